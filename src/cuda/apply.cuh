// The pass over the tensor, forward and backward alike.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"

namespace dropblock::cuda {

#ifndef APPLY_THREADS
#define APPLY_THREADS 256
#endif
#ifndef APPLY_LOADS
#define APPLY_LOADS 4
#endif
#ifndef HINTS
#define HINTS 0
#endif
constexpr uint32_t kApplyThreads = APPLY_THREADS;

// Loads that each thread has in flight.
template <int kWidth>
constexpr uint32_t kLoads = kWidth == 1 ? 8 : APPLY_LOADS;

template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Vector {
  T cells[kWidth];
};

template <typename V>
__device__ __forceinline__ V LoadV(const V* from) {
  if constexpr (sizeof(V) == 16 && (HINTS & 1)) return BitCast<V>(__ldcs((const uint4*)from));
  else if constexpr (sizeof(V) == 16) return BitCast<V>(*(const uint4*)from);
  else return *from;
}
template <typename V>
__device__ __forceinline__ void StoreV(V* to, V v) {
  if constexpr (sizeof(V) == 16 && (HINTS & 2)) __stcs((uint4*)to, BitCast<uint4>(v));
  else if constexpr (sizeof(V) == 16) *(uint4*)to = BitCast<uint4>(v);
  else *to = v;
}

// `kCount` vectors of `kWidth` cells, a thread block's width apart, from vector `first` on.
template <typename T, int kWidth, int kCount, bool kOneScale, bool kAccumulate>
__device__ __forceinline__ void ApplyVectors(const State& state, const Pass& pass, bool keep,
                                             uint32_t first, uint32_t end) {
  using V = Vector<T, kWidth>;
  const V* in = static_cast<const V*>(pass.in) + first;
  V* out = static_cast<V*>(pass.out) + first;
  const auto inside = [&](int i) { return first + i * kApplyThreads < end; };

  // The data does not depend on the mask, so its loads start while the mask is being painted.
  V values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (inside(i)) values[i] = LoadV(in + i * kApplyThreads);
  }
  AwaitPrevious();
  const bool identity = keep || state.header->identity;

  if (kAccumulate || !identity) {
    uint32_t bits[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t cell = (first + i * kApplyThreads) * kWidth;
      bits[i] = inside(i) && !identity ? state.Mask()[cell / 32] >> cell % 32 : ~0u;
    }
    Wide<T> scale = kOneScale && !identity ? state.Scales()[0] : 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!inside(i)) continue;
      V old;
      if (kAccumulate) old = out[i * kApplyThreads];
      uint32_t group = 0, group_end = 0;
      const uint32_t cell = (first + i * kApplyThreads) * kWidth;
      if (!kOneScale && !identity) {
        group = state.group_cells.Divide(cell);
        group_end = (group + 1) * state.group_cells.value;
        scale = state.Scales()[group];
      }
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        if (!kOneScale && k > 0 && cell + k == group_end) {
          scale = state.Scales()[++group];
          group_end += state.group_cells.value;
        }
        const Wide<T> value = bits[i] >> k & 1 ? Wide<T>(values[i].cells[k]) * scale : 0;
        values[i].cells[k] = T(kAccumulate ? Wide<T>(old.cells[k]) + value : value);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (inside(i)) StoreV(out + i * kApplyThreads, values[i]);
  }
}

// With `keep`, marks the state as the identity and applies that.
template <typename T, int kWidth, bool kOneScale, bool kAccumulate>
__global__ void __launch_bounds__(kApplyThreads) Apply(State state, Pass pass, bool keep) {
  const uint32_t vectors = state.cells / kWidth;
  ApplyVectors<T, kWidth, kLoads<kWidth>, kOneScale, kAccumulate>(
      state, pass, keep, blockIdx.x * kApplyThreads * kLoads<kWidth> + threadIdx.x, vectors);
  if (blockIdx.x != 0) return;
  if (keep && threadIdx.x == 0) state.header->identity = 1;
  if (kWidth > 1) {
    ApplyVectors<T, 1, 1, kOneScale, kAccumulate>(state, pass, keep, vectors * kWidth + threadIdx.x,
                                                  state.cells);
  }
}

// `out` is MXNet's own allocation or a user's slice, so this assumes no alignment.
template <typename T>
__global__ void __launch_bounds__(kApplyThreads) UnpackMask(State state, T* out) {
  const bool identity = state.header->identity;
#pragma unroll
  for (uint32_t i = 0; i < kLoads<1>; ++i) {
    const uint32_t cell = (blockIdx.x * kLoads<1> + i) * kApplyThreads + threadIdx.x;
    if (cell >= state.cells) return;
    out[cell] = T(identity || state.Mask()[cell / 32] >> cell % 32 & 1 ? 1.0f : 0.0f);
  }
}

}  // namespace dropblock::cuda
