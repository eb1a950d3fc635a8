// Applying masks on a GPU, in one pass with an addition or an activation.
//
// Threads take vectors of cells as in apply.cuh. Here a vector never spans two scales or the end of
// the tensor, because a tensor in which it could is taken one cell at a time (see IsAligned). A
// term is one of the masked tensors that the pass adds up (see FusedForwardParams).
#pragma once

#include "cuda/apply.cuh"

namespace dropblock::cuda {

__device__ __forceinline__ uint8_t* BytesOf(const MaskState& state) {
  return reinterpret_cast<uint8_t*>(state.mask);
}

// The scale and the mask bits that a state applies to one vector of cells. Bit 0 of `kept` belongs
// to the vector's first cell.
template <typename T>
struct Factor {
  Wide<T> scale;
  uint32_t kept;

  // Reads the factor of the vector that begins at `cell`. A state that is not filled counts as the
  // identity. With `identity_has_mask`, the mask of an identity state is read too. The code has no
  // branches, so that its loads start before the data has arrived.
  __device__ __forceinline__ static Factor Of(const MaskState& state, uint32_t cell, bool is_filled,
                                              bool identity_has_mask) {
    const double first = is_filled ? state.Scales()[0] : kIdentity;
    const bool drops = IsScale(first);
    const uint32_t byte = drops || identity_has_mask ? BytesOf(state)[cell / 8] : ~0u;
    const double* own = state.Scales() + state.group_cells.Divide(cell);
    const double scale = drops && !state.HasOneScale() ? *own : first;
    return {drops ? Wide<T>(scale) : 1, byte >> cell % 8};
  }

  __device__ __forceinline__ Wide<T> Times(Wide<T> value, int k) const {
    ApplyToCell(value, scale, bool(kept >> k & 1));
    return value;
  }
};

// Writes the `kWidth` mask bits of each lane's vector into the state. All lanes of a warp must call
// this together. Lanes that share a byte of the mask have all read its old value before one of them
// overwrites it.
template <int kWidth>
__device__ __forceinline__ void StoreBits(const MaskState& state, uint32_t cell, uint32_t bits) {
  uint32_t byte = bits << cell % 8;
  if (kWidth == 1) byte = __ballot_sync(~0u, bits) >> cell % 32;
#pragma unroll
  for (int lanes = 1; kWidth > 1 && lanes * kWidth < 8; lanes *= 2) {
    byte |= __shfl_xor_sync(~0u, byte, lanes);
  }
  if (cell % 8 == 0 && cell < state.cells) BytesOf(state)[cell / 8] = byte;
}

// Returns the index in the tensor of this thread's vector number `i`. The tensor is divided into
// parts, each of which has `kCount` vectors for each thread of a thread block.
template <int kCount>
__device__ __forceinline__ uint32_t VectorAt(uint32_t part, int i) {
  return (part * kCount + i) * kApplyThreads + threadIdx.x;
}

// Calls Activate on each value, and returns a bit for each, which is set if the function's slope is
// 1 there. It branches on the kind of activation only once for all the values.
template <typename T, bool kIsFirst, int kWidth>
__device__ __forceinline__ uint32_t ActivateAll(Wide<T> (&values)[kWidth], Activation activation) {
  uint32_t passing = 0;
  const auto as = [&](Activation::Kind kind) {
    activation.kind = kind, activation.is_first = kIsFirst;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      if (Activate<T>(values[k], activation)) passing += 1 << k;
    }
  };
  activation.kind == Activation::kRelu    ? as(Activation::kRelu)
  : activation.kind == Activation::kLeaky ? as(Activation::kLeaky)
                                          : as(Activation::kClip);
  return passing;
}

// Where a kernel applies its activation: nowhere, to the first term's input, or to the terms' sum.
enum class Activates { kNowhere, kFirst, kLast };

// Computes the formula of FusedForwardParams on part number `part` of the tensor, which has
// `kCount` vectors for each thread. All threads of a thread block must call this together.
template <typename T, int kWidth, int kCount, int kTerms, Activates kActivates>
__device__ __forceinline__ void ForwardPart(const FusedForwardParams& params, uint32_t part) {
  using Vector = Raw<T, kWidth>;
  const uint32_t vectors = params.terms[0].state.cells / kWidth;
  // Threads past the end repeat the last vector, and store nothing.
  const auto source = [&](int i) { return min(VectorAt<kCount>(part, i), vectors - 1); };
  // The data does not depend on the masks, so its loads start while they are being drawn.
  Vector inputs[kCount][kTerms];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      inputs[i][term] = static_cast<const Vector*>(params.terms[term].in)[source(i)];
    }
  }
  AwaitPrevious();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t vector = VectorAt<kCount>(part, i);
    Factor<T> factors[kTerms];
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      const MaskState& state = params.terms[term].state;
      const bool is_filled = params.terms[term].source != StateSource::kNone;
      factors[term] = Factor<T>::Of(state, source(i) * kWidth, is_filled, false);
      if (!is_filled && vector == 0) state.Scales()[0] = kIdentity;
    }
    auto cells = BitCast<Cells<T, kWidth>>(inputs[i][0]);
    const auto others = BitCast<Cells<T, kWidth>>(inputs[i][kTerms - 1]);
    Wide<T> values[kWidth];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) values[k] = cells.at[k];
    uint32_t passing = 0;
    if (kActivates == Activates::kFirst) passing = ActivateAll<T, true>(values, params.activation);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {
      values[k] = factors[0].Times(values[k], k);
      if (kTerms > 1) {
        Wide<T> other = factors[kTerms - 1].Times(others.at[k], k);
        RoundingTo<T>::Round(other);
        AddToCell<RoundingTo<T>>(values[k], other);
      }
    }
    if (kActivates == Activates::kLast) passing = ActivateAll<T, false>(values, params.activation);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) cells.at[k] = T(values[k]);
    if (vector < vectors) static_cast<Vector*>(params.out)[vector] = BitCast<Vector>(cells);
    if (kActivates == Activates::kNowhere || !params.keeps_states) continue;
    if (params.activation.kind == Activation::kLeaky) {
      StoreBits<kWidth>(params.signs, vector * kWidth, passing);
      continue;
    }
#pragma unroll
    for (int term = 0; term < (kActivates == Activates::kFirst ? 1 : kTerms); ++term) {
      StoreBits<kWidth>(params.terms[term].state, vector * kWidth, factors[term].kept & passing);
    }
  }
}

template <typename T, int kWidth, int kTerms, Activates kActivates>
__global__ void __launch_bounds__(kApplyThreads) FusedForward(const FusedForwardParams params) {
  ForwardPart<T, kWidth, kLoads<kWidth>, kTerms, kActivates>(params, blockIdx.x);
}

// Computes the formula of FusedBackwardParams. `kLeaks` says where a leaky ReLU was applied, if
// there was one.
template <typename T, int kWidth, int kTerms, Activates kLeaks>
__global__ void __launch_bounds__(kApplyThreads) FusedBackward(const FusedBackwardParams params) {
  using Vector = Raw<T, kWidth>;
  const uint32_t vectors = params.terms[0].state.cells / kWidth;
  Vector inputs[kLoads<kWidth>], addends[kLoads<kWidth>];
  Factor<T> factors[kLoads<kWidth>][kTerms];
  uint32_t signs[kLoads<kWidth>];
#pragma unroll
  for (int i = 0; i < kLoads<kWidth>; ++i) {
    const uint32_t vector = VectorAt<kLoads<kWidth>>(blockIdx.x, i), cell = vector * kWidth;
    if (vector >= vectors) break;
    if (kLeaks != Activates::kNowhere) signs[i] = BytesOf(params.signs)[cell / 8] >> cell % 8;
    inputs[i] = static_cast<const Vector*>(params.in)[vector];
    if (params.addend) addends[i] = static_cast<const Vector*>(params.addend)[vector];
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      factors[i][term] =
          Factor<T>::Of(params.terms[term].state, cell, true, params.activation.Gates(term));
    }
  }
#pragma unroll
  for (int i = 0; i < kLoads<kWidth>; ++i) {
    const uint32_t vector = VectorAt<kLoads<kWidth>>(blockIdx.x, i);
    if (vector >= vectors) break;
    auto gradient = BitCast<Cells<T, kWidth>>(inputs[i]);
    if (params.addend) {
      const auto addend = BitCast<Cells<T, kWidth>>(addends[i]);
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        gradient.at[k] = T(Wide<T>(gradient.at[k]) + Wide<T>(addend.at[k]));
      }
    }
    const auto leak = [&](Cells<T, kWidth>& cells) {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        const T leaked(Wide<T>(cells.at[k]) * params.activation.SlopeFor<T>());
        ReplaceUnless(signs[i] >> k & 1, cells.at[k], leaked);
      }
    };
    if (kLeaks == Activates::kLast) leak(gradient);
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
      Vector& out = static_cast<Vector*>(params.terms[term].out)[vector];
      Cells<T, kWidth> cells;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) cells.at[k] = T(factors[i][term].Times(gradient.at[k], k));
      if (kLeaks == Activates::kFirst && term == 0) leak(cells);
      if (params.terms[term].accumulate) {
        const auto old = BitCast<Cells<T, kWidth>>(out);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) cells.at[k] = T(Wide<T>(old.at[k]) + Wide<T>(cells.at[k]));
      }
      out = BitCast<Vector>(cells);
    }
  }
}

inline uintptr_t AddressesOf(const FusedForwardParams& params, int term) {
  return uintptr_t(params.out) | uintptr_t(params.terms[term].in);
}

inline uintptr_t AddressesOf(const FusedBackwardParams& params, int term) {
  return uintptr_t(params.in) | uintptr_t(params.addend) | uintptr_t(params.terms[term].out);
}

// Whether the pass can use vectors of 16 bytes. Each tensor's address must be a multiple of 16, and
// so must the size in bytes of each group of cells that share a scale.
template <typename Params>
bool IsAligned(const Params& params) {
  uintptr_t bits = 0;
  for (int term = 0; term < params.count; ++term) {
    bits |= AddressesOf(params, term) |
            params.terms[term].state.group_cells.value * SizeOf(params.dtype);
  }
  return bits % 16 == 0;
}

// Calls `launch(type, width, terms, thread_blocks)`. `type` is a value of the element type. `width`
// (the cells in a vector) and `terms` (the number of terms) are compile-time constants.
template <typename Params, typename Launch>
void WithFusedShape(const Params& params, Launch launch) {
  WithType(params.dtype, [&](auto type) {
    const auto with_width = [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      const uint32_t thread_blocks =
          CeilDiv(params.terms[0].state.cells, kApplyThreads * kLoads<kWidth> * kWidth);
      params.count > 1 ? launch(type, width, std::integral_constant<int, 2>(), thread_blocks)
                       : launch(type, width, std::integral_constant<int, 1>(), thread_blocks);
    };
    IsAligned(params) ? with_width(std::integral_constant<int, 16 / sizeof(type)>())
                      : with_width(std::integral_constant<int, 1>());
  });
}

inline void LaunchFusedForward(const FusedForwardParams& params, void* stream) {
  bool follows_draw = false;
  for (int term = 0; term < params.count; ++term) {
    follows_draw = follows_draw || params.terms[term].source == StateSource::kJustFilled;
  }
  const Launcher launcher = follows_draw ? Overlapping(stream) : InOrder(stream);
  WithFusedShape(params, [&](auto type, auto width, auto terms, uint32_t thread_blocks) {
    using T = decltype(type);
    constexpr int kWidth = decltype(width)::value, kTerms = decltype(terms)::value;
    const auto kernel =
        params.activation.is_first   ? FusedForward<T, kWidth, kTerms, Activates::kFirst>
        : params.activation.IsLast() ? FusedForward<T, kWidth, kTerms, Activates::kLast>
                                     : FusedForward<T, kWidth, 2, Activates::kNowhere>;
    launcher.Launch(kernel, thread_blocks, kApplyThreads, 0, params);
  });
}

inline void LaunchFusedBackward(const FusedBackwardParams& params, void* stream) {
  WithFusedShape(params, [&](auto type, auto width, auto terms, uint32_t thread_blocks) {
    using T = decltype(type);
    constexpr int kWidth = decltype(width)::value, kTerms = decltype(terms)::value;
    const auto kernel =
        params.activation.LeaksFirst()  ? FusedBackward<T, kWidth, kTerms, Activates::kFirst>
        : params.activation.LeaksLast() ? FusedBackward<T, kWidth, kTerms, Activates::kLast>
                                        : FusedBackward<T, kWidth, kTerms, Activates::kNowhere>;
    InOrder(stream).Launch(kernel, thread_blocks, kApplyThreads, 0, params);
  });
}

}  // namespace dropblock::cuda
