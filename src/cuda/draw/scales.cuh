// The kernels that count the kept cells of a finished mask, and compute its scales from the counts.
#pragma once

#include "cuda/draw/workspace.cuh"

namespace dropblock::cuda {

constexpr uint32_t kLoadThreads = 256;

// Copies the user's mask into the state, counts its kept cells, and writes the state's first scale.
__global__ void __launch_bounds__(kLoadThreads)
    LoadMask(UserMask user_mask, MaskState state, unsigned long long* total) {
  __shared__ uint32_t kept_here;
  LetNextStart();
  if (user_mask.noise.IsIdle()) {
    if (blockIdx.x == 0 && threadIdx.x == 0) state.Scales()[0] = kIdentity;
    return;
  }
  if (threadIdx.x == 0) kept_here = 0;
  __syncthreads();
  const bool aligned = reinterpret_cast<uintptr_t>(user_mask.bits) % sizeof(uint4) == 0;
  uint32_t kept = 0;
  for (uint32_t i = blockIdx.x * kLoadThreads + threadIdx.x;
       i < MaskState::MaskWords(state.cells) / 4; i += gridDim.x * kLoadThreads) {
    uint4 bits;
    if (aligned) {
      bits = __ldg(reinterpret_cast<const uint4*>(user_mask.bits) + i);
    } else {
      memcpy(&bits, user_mask.bits + sizeof(bits) * i, sizeof(bits));
    }
    reinterpret_cast<uint4*>(state.mask)[i] = bits;
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w}, left = state.cells - 128 * i;
#pragma unroll
    for (uint32_t k = 0; k < 4; ++k) kept += __popc(words[k] & LowBits(left - min(left, 32 * k)));
  }
  kept = SumOverThreadBlock(kept, &kept_here);
  if (threadIdx.x == 0 && IsLastToCount(total, gridDim.x, kept)) {
    state.Scales()[0] = FirstScaleOf(user_mask, state.cells, kept);
  }
}

// Sets each sample's scale to its cells divided by its kept cells. One thread block takes each
// sample. If the state has only one scale, the whole tensor counts as one sample.
__global__ void ScaleEachSample(MaskState state) {
  __shared__ uint32_t kept_here;
  LetNextStart();
  if (threadIdx.x == 0) kept_here = 0;
  AwaitPrevious();
  __syncthreads();
  if (state.IsIdentity()) return;
  const uint32_t size = state.group_cells.value, begin = blockIdx.x * size, end = begin + size;
  uint32_t kept = 0;
#pragma unroll 4
  for (uint32_t word = begin / 32 + threadIdx.x; word <= (end - 1) / 32; word += blockDim.x) {
    kept += __popc(state.mask[word] & BitsInRange(word, begin, end));
  }
  kept = SumOverThreadBlock(kept, &kept_here);
  if (threadIdx.x == 0) state.Scales()[blockIdx.x] = ScaleOf(Normalize::kSample, 0, size, kept);
}

}  // namespace dropblock::cuda
