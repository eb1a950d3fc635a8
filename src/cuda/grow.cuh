// Large blocks, where they may lie thousands deep. Stamping each would take time in proportion to
// that depth, so only their first cells are painted, and then grown by shifts of the whole mask.
#pragma once

#include <vector>

#include "cuda/launch.cuh"

namespace dropblock::cuda {

constexpr uint32_t kGrowThreads = 256;

// Up to a rate of 0.9, blocks lie at most about 150 deep on average.
inline bool IsGrown(const Draw& draw) {
  return draw.tensor.MostOverlap() > kDeepOverlap && (draw.rate_array.data || draw.rate > 0.9);
}

// Cuts the geometry's block down to one cell, and returns the shifts that restore it. Each doubles
// the copies of that cell along an axis.
inline std::vector<uint32_t> TakeShifts(Geometry* geometry) {
  std::vector<uint32_t> shifts;
  for (Steps& steps : geometry->block) {
    for (uint32_t copies = 1; copies < steps.count; copies *= 2) {
      shifts.push_back(Min(copies, steps.count - copies) * steps.stride);
    }
    steps = {};
  }
  geometry->reach = 0;
  return shifts;
}

// A cell is also dropped if the one `shift` before it was.
__global__ void __launch_bounds__(kGrowThreads)
    Grow(State state, const uint32_t* from, uint32_t shift, uint32_t* to) {
  const int word = blockIdx.x * kGrowThreads + threadIdx.x, back = word - int(shift / 32);
  if (word >= State::MaskWords(state.cells) || state.IsIdentity()) return;
  to[word] = from[word] &
             __funnelshift_l(back > 0 ? from[back - 1] : ~0u, back >= 0 ? from[back] : ~0u, shift);
}

}  // namespace dropblock::cuda
