// The library's entry points: MXNet's, through lib_api, and the Python package's.
#include "cpu/device.h"
#include "cuda/device.h"
#include "plugin/calls.h"
#include "plugin/definitions.h"
#include "plugin/registry.h"
#include "plugin/wheel_check.h"

// lib_api's implementation, from the installed MXNet. One of its entry points is wrapped below.
#define _partRegSize LibApiPartitionerCount
#include <lib_api.cc>
#undef _partRegSize

using namespace dropblock;

namespace {

// lib_api insists on a callback for each role. CompleteRegistration replaces them all before
// MXLoadLib returns.
template <typename... Arguments>
mxnet::ext::MXReturnValue Replaced(Arguments...) {
  plugin::Refuse("the library did not finish loading");
}

void RegisterPlaceholder(const plugin::Definition& definition) {
  // lib_api itself registers the backward operator, as GPUDropblock's twin.
  if (definition.gradient == plugin::Gradient::kNone) return;
  auto& op = mxnet::ext::Registry<mxnet::ext::CustomOp>::get()->add(definition.name);
  op.setParseAttrs(Replaced).setInferType(Replaced).setInferShape(Replaced);
  op.setForward(Replaced, "cpu");
  if (&definition == &plugin::DropblockDefinition()) op.setBackward(Replaced, "cpu");
}

}  // namespace

extern "C" {

// MXLoadLib's first call. It throws for an unknown MXNet, before anything is registered.
mxnet::ext::MXReturnValue initialize(int) {
  plugin::wheel::Mxnet();
  if (_opRegSize() == 0) {
    for (const auto* definition : plugin::AllDefinitions()) RegisterPlaceholder(*definition);
  }
  return mxnet::ext::MX_SUCCESS;
}

// MXLoadLib's first call after it has registered the operators.
int _partRegSize() {
  for (const auto* definition : plugin::AllDefinitions()) plugin::CompleteRegistration(*definition);
  return LibApiPartitionerCount();
}

// Null if the loaded MXNet is a known build, and otherwise why it is not.
const char* DropblockCheckMxnet() {
  thread_local std::string reason;
  try {
    plugin::wheel::Mxnet();
    return nullptr;
  } catch (const std::exception& error) {
    reason = error.what();
    return reason.c_str();
  }
}

void DropblockSetWarningHandler(void (*handler)(const char*)) {
  plugin::SetWarningHandler(handler);
}

void DropblockSetProcessIdentity(uint32_t rank, uint64_t lineage) {
  plugin::SetProcessIdentity(rank, lineage);
}

uint64_t DropblockSequenceKey(uint64_t seed, uint64_t call) {
  return SequenceKey(seed, call, 0, 0);
}

bool DropblockHasCuda() {
#ifdef DROPBLOCK_WITH_CUDA
  return true;
#else
  return false;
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
