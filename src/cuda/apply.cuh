// Applying a mask on a GPU: the pass over the tensor, forward and backward alike.
#pragma once

#include <type_traits>

#include "core/apply/cell.h"
#include "core/apply/params.h"
#include "core/mask/state.h"
#include "cuda/gpu.cuh"

namespace dropblock::cuda {

// Small thread blocks that each move 4 KB sweep memory in order, and measure fastest. With two or
// four 16-byte loads for each thread, or with 512 threads, the pass takes 2 to 5% longer.
//
// A thread loads a vector of kWidth cells at a time, which is normally 16 bytes. Unaligned data is
// loaded one cell at a time (kWidth is 1), and each thread then needs several loads in flight.
constexpr uint32_t kApplyThreads = 256;
template <int kWidth>
constexpr uint32_t kLoads = kWidth == 1 ? 8 : 1;

// A vector of cells as raw bits. A thread leaves its cells in this form until it has started to
// load the mask too. If it unpacked them sooner, it would wait for the data to arrive from memory
// before it asked for the mask.
template <typename T, int kWidth>
using Raw = std::conditional_t<kWidth == 1, T, uint4>;

template <typename T, int kWidth>
struct Cells {
  T at[kWidth];
};

// Whether `scale` is a real scale, and not kIdentity. This tests the sign bit, as most cards are
// slow to compare doubles.
__device__ __forceinline__ bool IsScale(double scale) { return __double2hiint(scale) >= 0; }

// Returns the results for the vector of `kWidth` cells that begins at `cell`. Bit 0 of `bits` is
// the mask's bit for `cell`.
template <typename T, int kWidth, bool kOneScale, bool kAccumulate>
__device__ __forceinline__ Raw<T, kWidth> ApplyToVector(const MaskState& state, uint32_t cell,
                                                        uint32_t bits, double first_scale,
                                                        Raw<T, kWidth> in,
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
  Wide<T> scales[kWidth];
#pragma unroll
  for (int k = 0; k < kWidth; ++k) scales[k] = scale;
  const bool spans_samples = !kOneScale && IsScale(first_scale) && group_end - cell < kWidth;
  if (spans_samples) {
#pragma unroll
    for (int k = 1; k < kWidth; ++k) scales[k] = state.Scales()[state.group_cells.Divide(cell + k)];
  }
#pragma unroll
  for (int k = 0; k < kWidth; ++k) {
    Wide<T> value = cells.at[k];
    ApplyToCell(value, scales[k], bool(bits >> k & 1));
    if (kAccumulate) AddToCell<RoundingTo<T>>(value, Wide<T>(old.at[k]));
    cells.at[k] = T(value);
  }
  return BitCast<Raw<T, kWidth>>(cells);
}

// Does one thread's share of the pass: `kCount` vectors of `kWidth` cells, which lie kApplyThreads
// vectors apart, from vector `first` on. It skips the vectors from `end` on.
template <typename T, int kWidth, int kCount, bool kOneScale, bool kAccumulate>
__device__ __forceinline__ void ApplyVectors(const MaskState& state, const ApplyParams& params,
                                             bool identity, uint32_t first, uint32_t end) {
  using Vector = Raw<T, kWidth>;
  const Vector* in = static_cast<const Vector*>(params.in) + first;
  Vector* out = static_cast<Vector*>(params.out) + first;
  const auto inside = [&](int i) { return first + i * kApplyThreads < end; };
  const auto cell = [&](int i) { return (first + i * kApplyThreads) * kWidth; };

  // The data does not depend on the mask, so its loads start while the mask is being drawn.
  Vector values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (inside(i)) values[i] = in[i * kApplyThreads];
  }
  AwaitPrevious();
  const double scale = identity ? kIdentity : state.Scales()[0];
  uint32_t words[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    words[i] = inside(i) && IsScale(scale) ? state.mask[cell(i) / 32] : ~0u;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!inside(i)) break;
    if (kAccumulate || IsScale(scale)) {
      values[i] = ApplyToVector<T, kWidth, kOneScale, kAccumulate>(
          state, cell(i), words[i] >> cell(i) % 32, scale, values[i], out + i * kApplyThreads);
    }
    out[i * kApplyThreads] = values[i];
  }
}

// Computes out = (kept ? in * scale : 0). With kAccumulate, it adds that result to `out`.
//
// With `identity`, the kernel marks the state as the identity, and keeps every cell unscaled.
template <typename T, int kWidth, bool kOneScale, bool kAccumulate>
__global__ void __launch_bounds__(kApplyThreads)
    Apply(MaskState state, ApplyParams params, bool identity) {
  const uint32_t vectors = state.cells / kWidth;
  ApplyVectors<T, kWidth, kLoads<kWidth>, kOneScale, kAccumulate>(
      state, params, identity, blockIdx.x * kApplyThreads * kLoads<kWidth> + threadIdx.x, vectors);
  if (blockIdx.x != 0) return;
  if (identity && threadIdx.x == 0) state.Scales()[0] = kIdentity;
  if (kWidth > 1) {  // This handles the cells after the last whole vector.
    ApplyVectors<T, 1, 1, kOneScale, kAccumulate>(state, params, identity,
                                                  vectors * kWidth + threadIdx.x, state.cells);
  }
}

// Computes out = (kept ? 1 : 0). `out` may be a user's slice, so the kernel assumes no alignment.
template <typename T>
__global__ void __launch_bounds__(kApplyThreads) UnpackMask(MaskState state, T* out) {
  const bool identity = state.IsIdentity();
#pragma unroll
  for (uint32_t i = 0; i < kLoads<1>; ++i) {
    const uint32_t cell = (blockIdx.x * kLoads<1> + i) * kApplyThreads + threadIdx.x;
    if (cell >= state.cells) return;
    out[cell] = T(identity || state.mask[cell / 32] >> cell % 32 & 1 ? 1.0f : 0.0f);
  }
}

template <typename T, int kWidth>
void LaunchApplyAs(const MaskState& state, const ApplyParams& params, void* stream) {
  const auto kernel =
      state.HasOneScale()
          ? (params.accumulate ? Apply<T, kWidth, true, true> : Apply<T, kWidth, true, false>)
          : (params.accumulate ? Apply<T, kWidth, false, true> : Apply<T, kWidth, false, false>);
  const Launcher launcher =
      params.source == StateSource::kJustFilled ? Overlapping(stream) : InOrder(stream);
  launcher.Launch(kernel, CeilDiv(state.cells, kApplyThreads * kLoads<kWidth> * kWidth),
                  kApplyThreads, 0, state, params, params.source == StateSource::kNone);
}

inline void LaunchApply(const MaskState& state, const ApplyParams& params, void* stream) {
  if (params.source == StateSource::kNone && params.in == params.out) {
    // The data stays as it is, so it is enough to mark the state as the identity. Any negative
    // first scale does that, and eight bytes of 0xBF make a negative double.
    constexpr int kNegativeByte = 0xBF;
    return Check(
        cudaMemsetAsync(state.Scales(), kNegativeByte, sizeof(double), InOrder(stream).stream));
  }
  const bool aligned =
      (reinterpret_cast<uintptr_t>(params.in) | reinterpret_cast<uintptr_t>(params.out)) % 16 == 0;
  WithType(params.dtype, [&](auto type) {
    using T = decltype(type);
    aligned ? LaunchApplyAs<T, 16 / sizeof(T)>(state, params, stream)
            : LaunchApplyAs<T, 1>(state, params, stream);
  });
}

inline void Unpack(const MaskState& state, DType dtype, void* out, void* stream) {
  WithType(dtype, [&](auto type) {
    using T = decltype(type);
    InOrder(stream).Launch(UnpackMask<T>, CeilDiv(state.cells, kApplyThreads * kLoads<1>),
                           kApplyThreads, 0, state, static_cast<T*>(out));
  });
}

}  // namespace dropblock::cuda
