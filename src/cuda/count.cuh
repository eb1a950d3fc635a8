// The kernels that count a finished mask, for its scales.
#pragma once

#include "cuda/workspace.cuh"

namespace dropblock::cuda {

constexpr uint32_t kAdoptThreads = 256;

// Copies a given mask into the state, and writes the first scale.
__global__ void __launch_bounds__(kAdoptThreads)
    AdoptMask(Given given, State state, unsigned long long* tally) {
  __shared__ uint32_t block_sum;
  LetNextStart();
  if (threadIdx.x == 0) block_sum = 0;
  __syncthreads();
  const bool aligned = reinterpret_cast<uintptr_t>(given.mask) % sizeof(uint4) == 0;
  uint32_t kept = 0;
  for (uint32_t i = blockIdx.x * kAdoptThreads + threadIdx.x; i < State::MaskWords(state.cells) / 4;
       i += gridDim.x * kAdoptThreads) {
    uint4 bits;
    if (aligned) {
      bits = __ldg(reinterpret_cast<const uint4*>(given.mask) + i);
    } else {
      memcpy(&bits, given.mask + sizeof(bits) * i, sizeof(bits));
    }
    reinterpret_cast<uint4*>(state.mask)[i] = bits;
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w}, left = state.cells - 128 * i;
#pragma unroll
    for (uint32_t k = 0; k < 4; ++k) kept += __popc(words[k] & LowBits(left - min(left, 32 * k)));
  }
  kept = SumOverBlock(kept, &block_sum);
  if (threadIdx.x == 0 && IsLastToCount(tally, kept)) {
    state.Scales()[0] = FirstScaleOf(given, state.cells, kept);
  }
}

// A block per sample. It replaces the first scale.
__global__ void ScaleEachSample(State state) {
  __shared__ uint32_t block_sum;
  LetNextStart();
  if (threadIdx.x == 0) block_sum = 0;
  AwaitPrevious();
  __syncthreads();
  if (state.IsIdentity()) return;
  const uint32_t size = state.group_cells.value, begin = blockIdx.x * size, end = begin + size;
  uint32_t kept = 0;
#pragma unroll 4
  for (uint32_t word = begin / 32 + threadIdx.x; word <= (end - 1) / 32; word += blockDim.x) {
    kept += __popc(state.mask[word] & BitsInRange(word, begin, end));
  }
  kept = SumOverBlock(kept, &block_sum);
  if (threadIdx.x == 0) state.Scales()[blockIdx.x] = ScaleOf(Normalize::kSample, 0, size, kept);
}

}  // namespace dropblock::cuda
