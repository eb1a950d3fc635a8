// The rate and the key of a call, where they lie in device memory.
#pragma once

#include "cuda/launch.cuh"

namespace dropblock::cuda {

// The fields of curandStatePhilox4_32_10_t, whose header not every toolkit has.
struct CurandState {
  unsigned long long counter_low;
  uint32_t counter_high[2];
  Words output;
  uint64_t key;
};

__device__ __forceinline__ double Read(Numbers numbers, int index = 0) {
  if (numbers.dtype == DType::kFloat32) return static_cast<const float*>(numbers.data)[index];
  if (numbers.dtype == DType::kFloat64) return static_cast<const double*>(numbers.data)[index];
  return __half2float(static_cast<const __half*>(numbers.data)[index]);
}

__device__ __forceinline__ void Write(Numbers numbers, int index, float value) {
  if (numbers.dtype == DType::kFloat32) static_cast<float*>(numbers.data)[index] = value;
  if (numbers.dtype == DType::kFloat64) static_cast<double*>(numbers.data)[index] = value;
  if (numbers.dtype == DType::kFloat16) static_cast<__half*>(numbers.data)[index] = value;
}

__device__ __forceinline__ double ReadRate(const Draw& draw) {
  if (!draw.rate_array.data) return draw.rate;
  if (!draw.share_array.data) return ClampRate(Read(draw.rate_array));
  return ShareOfRate(Read(draw.rate_array), Read(draw.share_array));
}

// For a block's first warp. The inverted word keeps these draws apart from other operators'.
__device__ __forceinline__ uint64_t ReadKey(const Draw& draw, Counter* counter) {
  unsigned long long sum = 0;
  if (threadIdx.x < draw.generator_count) {
    const CurandState state = *static_cast<const CurandState*>(draw.generators[threadIdx.x]);
    const Words words = Philox({uint32_t(state.counter_low), uint32_t(state.counter_low >> 32),
                                state.counter_high[0], ~state.counter_high[1]},
                               state.key);
    sum = uint64_t{words.y} << 32 | words.x;
  } else if (draw.counter.data && threadIdx.x < Counter::kBytes) {
    sum = Counter::Part(threadIdx.x, Read(draw.counter, threadIdx.x));
  }
  for (int distance = kMaxGenerators / 2; distance; distance /= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
  }
  counter->bits = sum;
  return draw.counter.data ? counter->Key(draw.seed, draw.device, draw.rank) : draw.seed + sum;
}

// For one thread, once all blocks have read the key.
__device__ __forceinline__ void AdvanceKey(const Draw& draw, Counter counter) {
#pragma unroll 1
  for (int i = 0; i < draw.generator_count; ++i) {
    atomicAdd(&static_cast<CurandState*>(draw.generators[i])->counter_low, 1);
  }
#pragma unroll 1
  for (int i = 0; draw.counter.data && i < Counter::kCallBytes; ++i) {
    Write(draw.counter, i, counter.Next(i));
  }
}

}  // namespace dropblock::cuda
