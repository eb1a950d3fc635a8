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

// Returns how many of MXNet's generators contribute to the key. On the portable path a call has a
// noise input, which is the output of a Dropout over ones. In training that input holds random
// bits, so the key needs no generator. The noise also stays the same if an executor runs the call
// again, whereas a generator would have moved on.
__device__ __forceinline__ int GeneratorsInUse(const MaskParams& params) {
  return params.noise.cells && SaysTraining(params.noise.cells) ? 0 : params.generators.count;
}

// Returns `params.seed`, unless `params.noise` selects a position in that seed's sequence. Then it
// returns the key at that position, which comes from the count of masks drawn so far or from the
// noise's 64 random bits. All lanes of a thread block's first warp must call this together.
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

// Returns the call's random key in thread 0. All lanes of a thread block's first warp must call
// this together. If the call has a counter input, the key comes from the seed's sequence, and
// `*counter` receives the input's value. Otherwise the key is ReadSeed's result plus one number
// from each generator in use. Inverting a word of a generator's counter keeps that number apart
// from the numbers that other operators take from the generator.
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

// Advances the count of masks, the generators and the counter input, so that the next call gets a
// new key. Only one thread may call this, and only once all thread blocks have read the key.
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
