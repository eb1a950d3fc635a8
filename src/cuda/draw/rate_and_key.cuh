// Reading a call's rate and random key from device memory.
#pragma once

#include "core/mask/params.h"
#include "cuda/launch.cuh"

namespace dropblock::cuda {

__device__ __forceinline__ double Read(ScalarArray array, int index = 0) {
  if (array.dtype == DType::kFloat32) return static_cast<const float*>(array.data)[index];
  if (array.dtype == DType::kFloat64) return static_cast<const double*>(array.data)[index];
  return __half2float(static_cast<const __half*>(array.data)[index]);
}

__device__ __forceinline__ void Write(ScalarArray array, int index, float value) {
  if (array.dtype == DType::kFloat32) static_cast<float*>(array.data)[index] = value;
  if (array.dtype == DType::kFloat64) static_cast<double*>(array.data)[index] = value;
  if (array.dtype == DType::kFloat16) static_cast<__half*>(array.data)[index] = value;
}

__device__ __forceinline__ double ReadRate(const MaskParams& params) {
  if (!params.rate_array.data) return params.rate;
  if (!params.share_array.data) return ClampRate(Read(params.rate_array));
  return ShareOfRate(Read(params.rate_array), Read(params.share_array));
}

// Noise that holds random bits is all that the key needs. It also stays the same if an executor
// runs the call again, which a generator would not.
__device__ __forceinline__ int GeneratorsInUse(const MaskParams& params) {
  return params.noise.cells && SaysTraining(params.noise.cells) ? 0 : params.generators.count;
}

// For a thread block's first warp.
__device__ __forceinline__ uint64_t ReadSeed(const MaskParams& params) {
  const GpuNoise& noise = params.noise;
  if (noise.position == GpuNoise::kNoSequence) return params.seed;
  uint64_t position = 0;
  if (noise.position == GpuNoise::kMasksCounted) {
    position = *static_cast<volatile uint64_t*>(noise.masks);
  } else {
    for (int first = 0; first < kNoiseCells; first += 32) {
      position = position << 32 | __ballot_sync(~0u, noise.cells[first + threadIdx.x] != 0);
    }
  }
  return SequenceKey(params.seed, noise.call + position, noise.replica, params.rank);
}

// For a thread block's first warp. Inverting a word of a generator's counter keeps the key apart
// from the numbers that other operators take from that generator.
__device__ __forceinline__ uint64_t ReadKey(const MaskParams& params, SequenceCounter* counter) {
  unsigned long long sum = 0;
  if (threadIdx.x < GeneratorsInUse(params)) {
    const auto* generator = static_cast<const uint64_t*>(params.generators.counters[threadIdx.x]);
    const uint64_t low = generator[0], high = generator[1];
    const PhiloxWords words =
        Philox({uint32_t(low), uint32_t(low >> 32), uint32_t(high), ~uint32_t(high >> 32)},
               generator[params.generators.key_offset / sizeof(uint64_t)]);
    sum = uint64_t{words.y} << 32 | words.x;
  } else if (params.counter.data && threadIdx.x < SequenceCounter::kBytes) {
    sum = SequenceCounter::Part(threadIdx.x, Read(params.counter, threadIdx.x));
  }
  for (int distance = kMaxGenerators / 2; distance; distance /= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
  }
  counter->bits = sum;
  return params.counter.data ? counter->Key(params.seed, params.device, params.rank)
                             : ReadSeed(params) + sum;
}

// For one thread, once all thread blocks have read the key.
__device__ __forceinline__ void AdvanceKey(const MaskParams& params, SequenceCounter counter) {
  if (params.noise.masks) atomicAdd(reinterpret_cast<unsigned long long*>(params.noise.masks), 1);
#pragma unroll 1
  for (int i = GeneratorsInUse(params) - 1; i >= 0; --i) {
    atomicAdd(static_cast<unsigned long long*>(params.generators.counters[i]), 1);
  }
#pragma unroll 1
  for (int i = 0; params.counter.data && i < SequenceCounter::kCallBytes; ++i) {
    Write(params.counter, i, counter.Next(i));
  }
}

}  // namespace dropblock::cuda
