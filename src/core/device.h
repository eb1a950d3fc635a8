// The functions that the CPU and the GPU each offer to the operators. An operator first fills a
// MaskState, which is a mask with its scales, and then applies that state to a tensor.
#pragma once

#include <memory>

#include "core/apply/params.h"
#include "core/mask/params.h"

namespace dropblock {

// In each function, `stream` is a cudaStream_t. The CPU ignores it.
struct Device {
  // Both functions fill a state's mask and scales: `draw` with a random mask, and `load` with the
  // user's mask.
  void (*draw)(const MaskParams& params, const MaskState& state, void* stream);
  void (*load)(const UserMask& mask, const MaskState& state, void* stream);

  void (*apply)(const MaskState& state, const ApplyParams& params, void* stream);
  void (*fused_forward)(const FusedForwardParams& params, void* stream);
  // Runs `draw` into `state`, which belongs to one of the terms in `params`, and then runs
  // `fused_forward`. A GPU may do both in one launch.
  void (*draw_then_fused_forward)(const MaskParams& mask, const MaskState& state,
                                  const FusedForwardParams& params, void* stream);
  void (*fused_backward)(const FusedBackwardParams& params, void* stream);
  // Writes the mask as a tensor: out = (kept ? 1 : 0).
  void (*unpack)(const MaskState& state, DType dtype, void* out, void* stream);

  struct {
    void (*copy)(void* to, const void* from, size_t bytes, void* stream);
    // Copies to the host, and waits until the copy is complete.
    void (*fetch)(void* host, const void* from, size_t bytes, void* stream);
    void (*clear)(void* array, size_t bytes, void* stream);
    // Returns a new counter that starts at 0. It lies in the host's memory, and a GPU's kernels can
    // read and write it too. The CPU's Device leaves this function null.
    std::shared_ptr<uint64_t> (*new_count)();
  } memory;
};

}  // namespace dropblock
