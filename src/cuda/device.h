// DropBlock on a CUDA GPU. This header needs no CUDA toolkit.
#pragma once

#include <string_view>

#include "core/device.h"

namespace dropblock::cuda {

// Only `fetch` waits for the GPU. The other functions that take a stream just enqueue work on it.
extern const Device kDevice;

// Lets a test force a code path that this GPU or tensor would not take by itself. Returns false if
// the name is not one of these:
// - "auto" restores the default.
// - "serial" lets no kernels overlap, as on GPUs before Hopper.
// - "small-tiles" draws masks in tiny tiles, whose lists of block starts also overflow.
// - "little-memory" limits the tiles to the size that they have on a T4.
// - "two-launches" draws and applies in separate kernels, even for a small fused layer.
bool ForceStrategy(std::string_view name);

}  // namespace dropblock::cuda
