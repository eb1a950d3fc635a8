// What an operator can ask of the CPU or of a GPU: first fill a MaskState, and then apply it.
#pragma once

#include <memory>

#include "core/apply/params.h"
#include "core/mask/params.h"

namespace dropblock {

// `stream` is a cudaStream_t, and unused on the CPU.
struct Device {
  // Each of these fills a state's mask and scales.
  void (*draw)(const MaskParams& params, const MaskState& state, void* stream);
  void (*load)(const UserMask& mask, const MaskState& state, void* stream);

  void (*apply)(const MaskState& state, const ApplyParams& params, void* stream);
  void (*fused_forward)(const FusedForwardParams& params, void* stream);
  // `draw` into a term's state, and then `fused_forward`. A GPU may do both in one launch.
  void (*draw_then_fused_forward)(const MaskParams& mask, const MaskState& state,
                                  const FusedForwardParams& params, void* stream);
  void (*fused_backward)(const FusedBackwardParams& params, void* stream);
  // out = (kept ? 1 : 0)
  void (*unpack)(const MaskState& state, DType dtype, void* out, void* stream);

  struct {
    void (*copy)(void* to, const void* from, size_t bytes, void* stream);
    // Copies to the host, and waits for that.
    void (*fetch)(void* host, const void* from, size_t bytes, void* stream);
    void (*clear)(void* array, size_t bytes, void* stream);
    // A zero in the host's memory, which a GPU's kernels can read and write too. Null for the CPU.
    std::shared_ptr<uint64_t> (*new_count)();
  } memory;
};

}  // namespace dropblock
