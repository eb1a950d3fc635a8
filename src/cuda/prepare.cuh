// The first kernel of a draw: fills the header, with no help from the host.
#pragma once

#include "core/philox.h"
#include "cuda/launch.cuh"

namespace dropblock::cuda {

constexpr uint32_t kPrepareThreads = 256;  // eight bits of the search a round, so four rounds

// The fields of curandStatePhilox4_32_10_t, whose header not every toolkit has.
struct CurandState {
  Words counter, output;
  uint64_t key;
};

// Advances the generator. The inverted word keeps this draw apart from those of other operators.
__device__ inline uint64_t NextKey(CurandState* generator) {
  const Words counter = generator->counter;
  generator->counter.x = counter.x + 1;
  generator->counter.y = counter.y + (counter.x == ~0u);
  const Words words = Philox({counter.x, counter.y, counter.z, ~counter.w}, generator->key);
  return uint64_t{words.y} << 32 | words.x;
}

__device__ inline double ReadRate(const void* array, DType dtype) {
  return ClampRate(dtype == DType::kFloat32   ? *static_cast<const float*>(array)
                   : dtype == DType::kFloat64 ? *static_cast<const double*>(array)
                                              : __half2float(*static_cast<const __half*>(array)));
}

// Each thread tries one candidate a round. The whole block must call this together.
struct SearchTogether {
  template <typename Holds>
  DROPBLOCK_INLINE uint32_t operator()(Holds holds) const {
    uint32_t found = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
      const uint32_t candidate = found + (threadIdx.x << shift);
      const bool passes = threadIdx.x > 0 && candidate < kBitsOfOne && holds(candidate);
      found += __syncthreads_count(passes) << shift;
    }
#endif
    return found;
  }
};

// `law` is that of `draw.rate`; a rate from an array is solved here.
__global__ void __launch_bounds__(kPrepareThreads) Prepare(Draw draw, Law law, Header* header) {
  LetNextStart();
  const double rate = draw.rate_array ? ReadRate(draw.rate_array, draw.rate_dtype) : draw.rate;
  if (threadIdx.x == 0) {
    header->identity = rate == 0;
    header->rate = rate;
    header->tally = 0;
  }
  if (rate == 0) return;

  // The last warp has no candidate below 1 in the search's first round, so it fetches the key.
  if (threadIdx.x >= kPrepareThreads - 32) {
    const int lane = threadIdx.x % 32;
    CurandState* generator = nullptr;
    // Constant indices keep the argument out of local memory.
#pragma unroll
    for (int i = 0; i < kMaxGenerators; ++i) {
      if (i == lane) generator = static_cast<CurandState*>(draw.generators[i]);
    }
    unsigned long long key = lane < draw.generator_count ? NextKey(generator) : 0;
    for (int distance = 16; distance; distance /= 2) key += __shfl_xor_sync(~0u, key, distance);
    if (lane == 0) header->key = draw.seed + key;
  }

  if (draw.rate_array) {
    const float chance = StartChance(draw.plane, float(rate), SearchTogether());
    if (threadIdx.x == 0) FillLaw(chance, &law);
  }
  if (threadIdx.x == 0) header->law = law;
}

}  // namespace dropblock::cuda
