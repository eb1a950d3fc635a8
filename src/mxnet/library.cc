// The library's entry points. MXNet calls some through lib_api, its public API for operator
// libraries, and the Python package calls the others.
#include <dlfcn.h>

#include "cpu/device.h"
#include "cuda/device.h"
#include "mxnet/lib_api/origin.h"
#include "mxnet/lib_api/portable.h"
#include "mxnet/native/registry.h"
#include "mxnet/native/wheel_check.h"
#include "ops/calls.h"
#include "ops/json.h"
#include "ops/operators.h"

// This includes lib_api's implementation from the installed MXNet. The macros rename two of its
// entry points, so that they can be wrapped below.
#define _opCallMutateInputs LibApiListMutated
#define _partRegSize LibApiPartitionerCount
#include <lib_api.cc>
#undef _partRegSize
#undef _opCallMutateInputs

using namespace dropblock;

namespace {

// Whether this process was forked after MXNet was loaded. This asks MXNet, and so also detects a
// fork that came before this library was loaded.
bool MxnetWasForked() {
  void* mxnet = dlopen("libmxnet.so", RTLD_LAZY | RTLD_NOLOAD);
  const auto get = (void* (*)())dlsym(mxnet, "_ZN5mxnet18LibraryInitializer3GetEv");
  const auto ask = (bool (*)(void*))dlsym(mxnet, "_ZNK5mxnet18LibraryInitializer10was_forkedEv");
  return get && ask && ask(get());
}

}  // namespace

extern "C" {

// Returns the reason why the operators are registered through the public API alone, which is the
// portable path. Returns an empty string if the full registration is in use.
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

// MXLoadLib calls this function first.
mxnet::ext::MXReturnValue initialize(int) {
  if (MxnetWasForked()) cpu::UseOneThread();
  if (_opRegSize() == 0) {
    lib_api::RegisterPortableOperators();
    lib_api::RegisterPlaceholders();
  }
  return mxnet::ext::MX_SUCCESS;
}

// This is the first function that MXLoadLib calls after it has registered the operators, so the
// registration is completed here.
int _partRegSize() {
  for (const auto schema : ops::kSchemas) {
    if (!*DropblockWhyPortable()) native::CompleteRegistration(schema());
  }
  return LibApiPartitionerCount();
}

// lib_api allocates the list of indices, and MXNet copies that list but never frees it. So each
// call frees the list of the call before.
int _opCallMutateInputs(mxnet::ext::mutateInputs_t list, const char* const* keys,
                        const char* const* values, int count, int** indices, int* size) {
  thread_local std::unique_ptr<int, void (*)(void*)> last(nullptr, free);
  const int status = LibApiListMutated(list, keys, values, count, indices, size);
  last.reset(*indices);
  return status;
}

// Returns a JSON list of all schemas. It works without MXNet.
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

// Returns a hash of an NDArray's dtype and of its sizes apart from the batch axis, or 0 if MXNet
// cannot tell them. The two functions are MXNDArrayGetDType and MXNDArrayGetShapeEx of MXNet's C
// API. Reading `dtype` and `shape` in Python is slower, which matters for a layer whose call is
// skipped, as that check is most of its cost.
uint64_t DropblockHashOfKind(int (*get_type)(void*, int*),
                             int (*get_shape)(void*, int*, const int**), void* array) {
  int type, rank;
  const int* sizes;
  if (get_type(array, &type) || get_shape(array, &rank, &sizes)) return 0;
  uint64_t hash = SequenceKey(type, rank, 0, 0);
  for (int axis = 1; axis < rank; ++axis) hash = SequenceKey(hash, sizes[axis], 0, 0);
  return hash;
}

// Returns the CUDA toolkit's version and then the GPU architectures of this build, separated by
// spaces. Returns an empty string for a build without CUDA.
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
