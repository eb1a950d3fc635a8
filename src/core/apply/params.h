// One pass over a tensor, forward or backward, that applies a MaskState.
#pragma once

#include "core/dtype.h"

namespace dropblock {

// Where a pass gets its MaskState from.
enum class StateSource {
  kJustFilled,  // the device's previous step, which a GPU may still be running as the pass starts
  kStored,      // an earlier call
  kNone,        // nowhere: the pass marks the state as the identity, and applies that
};

struct ApplyParams {
  DType dtype;
  const void* in;
  void* out;        // may be `in`
  bool accumulate;  // whether to add to `out`
  StateSource source;
};

}  // namespace dropblock
