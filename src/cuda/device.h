// DropBlock on a CUDA GPU. This header needs no CUDA toolkit.
#pragma once

#include <string_view>

#include "core/device.h"

namespace dropblock::cuda {

// Calls only enqueue work on their stream, but for `fetch`.
extern const Device kDevice;

// For tests: "auto", "serial" (no overlap between kernels, as before Hopper), "small-tiles" (which
// also overflow their list of darts), "little-memory" (a T4's tiles) or "two-launches" (also for a
// small fused layer). False for any other name.
bool ForceStrategy(std::string_view name);

}  // namespace dropblock::cuda
