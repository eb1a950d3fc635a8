// The pass over the tensor, forward and backward alike.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"

namespace dropblock::cuda {

// Small blocks that each move 4 KB sweep memory in order, and measure fastest: with two or four
// 16-byte loads a thread, or 512 threads, the pass takes 2 to 5% longer. Single cells need several
// loads in flight.
constexpr uint32_t kApplyThreads = 256;
template <int kWidth>
constexpr uint32_t kLoads = kWidth == 1 ? 8 : 1;

template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// A thread's cells stay raw bits until the mask's load is under way too: taking them apart any
// sooner would wait for one trip to memory before starting the other.
template <typename T, int kWidth>
using Raw = std::conditional_t<kWidth == 1, T, uint4>;

template <typename T, int kWidth>
struct Cells {
  T at[kWidth];
};

// Whether it is not the mark of the identity. Most cards are slow to compare doubles.
__device__ __forceinline__ bool IsScale(double scale) { return __double2hiint(scale) >= 0; }

// `bits` starts at the bit of `cell`, the first of `kWidth`.
template <typename T, int kWidth, bool kOneScale, bool kAccumulate>
__device__ __forceinline__ Raw<T, kWidth> Scale(const State& state, uint32_t cell, uint32_t bits,
                                                double first_scale, Raw<T, kWidth> in,
                                                const Raw<T, kWidth>* out) {
  auto cells = BitCast<Cells<T, kWidth>>(in);
  Cells<T, kWidth> old;
  if (kAccumulate) old = BitCast<Cells<T, kWidth>>(*out);
  Wide<T> scale = Wide<T>(first_scale);
  if (!IsScale(first_scale)) scale = 1;
  uint32_t group = 0, group_end = 0;
  if (!kOneScale && IsScale(first_scale)) {
    group = state.group_cells.Divide(cell);
    group_end = (group + 1) * state.group_cells.value;
    scale = state.Scales()[group];
  }
  Wide<T> values[kWidth];
#pragma unroll
  for (int k = 0; k < kWidth; ++k) values[k] = Wide<T>(cells.at[k]) * scale;
  if (!kOneScale && IsScale(first_scale) &&
      group_end - cell < kWidth) {  // a sample ends among these cells
#pragma unroll
    for (int k = 1; k < kWidth; ++k) {
      values[k] =
          Wide<T>(cells.at[k]) * Wide<T>(state.Scales()[state.group_cells.Divide(cell + k)]);
    }
  }
#pragma unroll
  for (int k = 0; k < kWidth; ++k) {
    const Wide<T> value = bits >> k & 1 ? values[k] : 0;
    cells.at[k] = T(kAccumulate ? Wide<T>(old.at[k]) + value : value);
  }
  return BitCast<Raw<T, kWidth>>(cells);
}

// `kCount` vectors of `kWidth` cells, a thread block's width apart, from vector `first` on.
template <typename T, int kWidth, int kCount, bool kOneScale, bool kAccumulate>
__device__ __forceinline__ void ApplyVectors(const State& state, const Pass& pass, bool keep,
                                             uint32_t first, uint32_t end) {
  using Vector = Raw<T, kWidth>;
  const Vector* in = static_cast<const Vector*>(pass.in) + first;
  Vector* out = static_cast<Vector*>(pass.out) + first;
  const auto inside = [&](int i) { return first + i * kApplyThreads < end; };
  const auto cell = [&](int i) { return (first + i * kApplyThreads) * kWidth; };

  // The data does not depend on the mask, so its loads start while the mask is being painted.
  Vector values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (inside(i)) values[i] = in[i * kApplyThreads];
  }
  AwaitPrevious();
  const double scale = keep ? kIdentity : state.Scales()[0];
  uint32_t words[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    words[i] = inside(i) && IsScale(scale) ? state.mask[cell(i) / 32] : ~0u;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!inside(i)) break;
    if (kAccumulate || IsScale(scale)) {
      values[i] = Scale<T, kWidth, kOneScale, kAccumulate>(
          state, cell(i), words[i] >> cell(i) % 32, scale, values[i], out + i * kApplyThreads);
    }
    out[i * kApplyThreads] = values[i];
  }
}

// With `keep`, marks the state as the identity and applies that.
template <typename T, int kWidth, bool kOneScale, bool kAccumulate>
__global__ void __launch_bounds__(kApplyThreads) Apply(State state, Pass pass, bool keep) {
  const uint32_t vectors = state.cells / kWidth;
  ApplyVectors<T, kWidth, kLoads<kWidth>, kOneScale, kAccumulate>(
      state, pass, keep, blockIdx.x * kApplyThreads * kLoads<kWidth> + threadIdx.x, vectors);
  if (blockIdx.x != 0) return;
  if (keep && threadIdx.x == 0) state.Scales()[0] = kIdentity;
  if (kWidth > 1) {
    ApplyVectors<T, 1, 1, kOneScale, kAccumulate>(state, pass, keep, vectors * kWidth + threadIdx.x,
                                                  state.cells);
  }
}

// `out` may be a user's slice, so this assumes no alignment.
template <typename T>
__global__ void __launch_bounds__(kApplyThreads) UnpackMask(State state, T* out) {
  const bool identity = state.IsIdentity();
#pragma unroll
  for (uint32_t i = 0; i < kLoads<1>; ++i) {
    const uint32_t cell = (blockIdx.x * kLoads<1> + i) * kApplyThreads + threadIdx.x;
    if (cell >= state.cells) return;
    out[cell] = T(identity || state.mask[cell / 32] >> cell % 32 & 1 ? 1.0f : 0.0f);
  }
}

}  // namespace dropblock::cuda
