// A second way to draw a mask, for blocks so large that thousands may cover one cell. Setting each
// block's bits would take time in proportion to that overlap. So only the first cell of each block
// is set, and those cells are then dilated into blocks by shifting the whole mask.
#pragma once

#include <vector>

#include "core/mask/params.h"
#include "cuda/launch.cuh"

namespace dropblock::cuda {

constexpr uint32_t kDilateThreads = 256;

// Whether the mask is drawn by dilation. Up to a rate of 0.9, at most about 150 blocks cover a cell
// on average, and setting each block's bits is fast enough. The host cannot see a rate that is in
// an array, and so treats it as high.
inline bool IsDilated(const MaskParams& params) {
  const uint32_t count = params.tensor.count;
  return params.tensor.OverlapsDeeply() &&
         (count ? count > 150 : params.rate_array.data || params.rate > 0.9);
}

// Cuts the geometry's block down to one cell, and returns the shifts with which Dilate restores the
// block. Each shift doubles the copies of that cell along an axis, or adds the last missing copies.
inline std::vector<uint32_t> TakeShifts(Geometry* geometry) {
  std::vector<uint32_t> shifts;
  for (Repeats& repeats : geometry->block) {
    for (uint32_t copies = 1; copies < repeats.count; copies *= 2) {
      shifts.push_back(Min(copies, repeats.count - copies) * repeats.stride);
    }
    repeats = {};
  }
  geometry->reach = 0;
  return shifts;
}

// Computes to[cell] = from[cell] & from[cell - shift], where 1 means kept.
__global__ void __launch_bounds__(kDilateThreads)
    Dilate(MaskState state, const uint32_t* from, uint32_t shift, uint32_t* to) {
  const int word = blockIdx.x * kDilateThreads + threadIdx.x, back = word - int(shift / 32);
  if (word >= MaskState::MaskWords(state.cells) || state.IsIdentity()) return;
  to[word] = from[word] &
             __funnelshift_l(back > 0 ? from[back - 1] : ~0u, back >= 0 ? from[back] : ~0u, shift);
}

}  // namespace dropblock::cuda
