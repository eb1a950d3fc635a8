// The library's entry points: MXNet's, through lib_api, and the Python package's.
#include <dlfcn.h>

#include "cpu/device.h"
#include "cuda/device.h"
#include "mxnet/lib_api/portable.h"
#include "mxnet/native/registry.h"
#include "mxnet/native/wheel_check.h"
#include "ops/calls.h"
#include "ops/json.h"
#include "ops/operators.h"

// lib_api's implementation, from the installed MXNet. Two of its entry points are wrapped below.
#define _opCallMutateInputs LibApiListMutated
#define _partRegSize LibApiPartitionerCount
#include <lib_api.cc>
#undef _partRegSize
#undef _opCallMutateInputs

using namespace dropblock;

namespace {

// Whether this process was forked after MXNet was loaded, even if before this library was.
bool MxnetWasForked() {
  void* mxnet = dlopen("libmxnet.so", RTLD_LAZY | RTLD_NOLOAD);
  const auto get = (void* (*)())dlsym(mxnet, "_ZN5mxnet18LibraryInitializer3GetEv");
  const auto ask = (bool (*)(void*))dlsym(mxnet, "_ZNK5mxnet18LibraryInitializer10was_forkedEv");
  return get && ask && ask(get());
}

}  // namespace

extern "C" {

// Why the operators are registered through the public API alone, or else an empty text.
const char* DropblockWhyPortable() {
  static const std::string reason = []() -> std::string {
    const char* forced = getenv("MXNET_DROPBLOCK_PORTABLE");
    if (forced && forced == std::string("1")) return "MXNET_DROPBLOCK_PORTABLE=1";
    try {
      wheel::Mxnet();
      return "";
    } catch (const std::exception& error) {
      return error.what();
    }
  }();
  return reason.c_str();
}

// MXLoadLib's first call.
mxnet::ext::MXReturnValue initialize(int) {
  if (MxnetWasForked()) cpu::UseOneThread();
  if (_opRegSize() == 0) {
    lib_api::RegisterPortableOperators();
    lib_api::RegisterPlaceholders();
  }
  return mxnet::ext::MX_SUCCESS;
}

// MXLoadLib's first call after it has registered the operators.
int _partRegSize() {
  for (const auto schema : ops::kSchemas) {
    if (!*DropblockWhyPortable()) native::CompleteRegistration(schema());
  }
  return LibApiPartitionerCount();
}

// MXNet copies the list and never frees it, so each call frees the one before.
int _opCallMutateInputs(mxnet::ext::mutateInputs_t list, const char* const* keys,
                        const char* const* values, int count, int** indices, int* size) {
  thread_local std::unique_ptr<int, void (*)(void*)> last(nullptr, free);
  const int status = LibApiListMutated(list, keys, values, count, indices, size);
  last.reset(*indices);
  return status;
}

// A JSON list of all schemas. This needs no MXNet.
const char* DropblockSchemas() {
  static const std::string text =
      ops::JsonList(ops::kSchemas, [](auto schema) { return ops::ToJson(schema()); });
  return text.c_str();
}

void DropblockSetWarningHandler(void (*handler)(const char*)) { ops::SetWarningHandler(handler); }

void DropblockSetCurrentCpuGetter(int (*current)()) { lib_api::SetCurrentCpuGetter(current); }

void DropblockSetProcessIdentity(uint32_t rank, uint64_t lineage) {
  ops::SetProcessIdentity(rank, lineage);
}

void DropblockSetThreadIdentity(uint64_t salt, bool is_callback) {
  ops::ThisThread() = {salt, is_callback};
}

uint64_t DropblockSequenceKey(uint64_t seed, uint64_t call) {
  return SequenceKey(seed, call, 0, 0);
}

// The toolkit's version and then the architectures, with spaces between. Empty without CUDA.
const char* DropblockCudaBuild() {
#ifdef DROPBLOCK_WITH_CUDA
  return DROPBLOCK_WITH_CUDA;
#else
  return "";
#endif
}

const char* DropblockCpuStrategy() { return cpu::Strategy(); }

bool DropblockForceStrategy(bool gpu, const char* name) {
#ifdef DROPBLOCK_WITH_CUDA
  if (gpu) return cuda::ForceStrategy(name);
#endif
  return !gpu && cpu::ForceStrategy(name);
}

}  // extern "C"
