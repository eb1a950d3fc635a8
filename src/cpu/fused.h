// Applying masks on the CPU, in one pass with an addition or an activation.
#pragma once

#include "cpu/apply.h"

namespace dropblock::cpu {

// These implement `fused_forward` and `fused_backward` of Device (core/device.h).
void FusedForward(const FusedForwardParams& params, void*);
void FusedBackward(const FusedBackwardParams& params, void*);

// A range of cells in a fused pass, over which no term's scale changes. A term is one of the masked
// tensors that the pass adds up (see FusedForwardParams).
template <typename Params>
struct FusedRange {
  Params params;
  const uint8_t* masks[kMostTerms];  // a null mask keeps every cell
  const uint8_t* signs;
  double scales[kMostTerms];
  uint32_t begin, end;
};
using ForwardRange = FusedRange<FusedForwardParams>;
using BackwardRange = FusedRange<FusedBackwardParams>;

inline void StoreBit(const MaskState& state, size_t cell, bool bit) {
  uint8_t& byte = reinterpret_cast<uint8_t*>(state.mask)[cell / 8];
  byte = (byte & ~(1 << cell % 8)) | bit << cell % 8;
}

// Computes the formula of FusedForwardParams, one cell at a time from `begin` to `end`.
template <typename T>
void FusedForwardCells(const ForwardRange range, size_t begin, size_t end) {
  const FusedForwardParams& params = range.params;
  const Activation& activation = params.activation;
  for (size_t cell = begin; cell < end; ++cell) {
    Wide<T> values[kMostTerms] = {};
    bool passes = true;
    for (int term = 0; term < params.count; ++term) {
      values[term] = static_cast<const T*>(params.terms[term].in)[cell];
      if (term == 0 && activation.is_first) passes = Activate<T>(values[0], activation);
      ApplyToCell(values[term], Wide<T>(range.scales[term]), IsKept(range.masks[term], cell));
    }
    if (params.count > 1) {
      RoundingTo<T>::Round(values[1]);
      AddToCell<RoundingTo<T>>(values[0], values[1]);
    }
    if (activation.IsLast()) passes = Activate<T>(values[0], activation);
    static_cast<T*>(params.out)[cell] = T(values[0]);
    if (!params.keeps_states) continue;
    if (activation.kind == Activation::kLeaky) StoreBit(params.signs, cell, passes);
    for (int term = 0; term < params.count && activation.Gates(term); ++term) {
      StoreBit(params.terms[term].state, cell, passes && IsKept(range.masks[term], cell));
    }
  }
}

// Computes the formula of FusedBackwardParams, one cell at a time from `begin` to `end`.
template <typename T>
void FusedBackwardCells(const BackwardRange range, size_t begin, size_t end) {
  const FusedBackwardParams& params = range.params;
  const Activation& activation = params.activation;
  const Wide<T> slope = activation.SlopeFor<T>();
  for (size_t cell = begin; cell < end; ++cell) {
    Wide<T> gradient = static_cast<const T*>(params.in)[cell];
    if (params.addend) {
      gradient += static_cast<const T*>(params.addend)[cell];
      RoundingTo<T>::Round(gradient);
    }
    const bool positive = IsKept(range.signs, cell);
    if (activation.LeaksLast()) Leak<RoundingTo<T>>(gradient, slope, positive, false);
    for (int term = 0; term < params.count; ++term) {
      T& out = static_cast<T*>(params.terms[term].out)[cell];
      Wide<T> value = gradient;
      ApplyToCell(value, Wide<T>(range.scales[term]), IsKept(range.masks[term], cell));
      if (term == 0 && activation.LeaksFirst()) Leak<RoundingTo<T>>(value, slope, positive, true);
      if (params.terms[term].accumulate) AddToCell<RoundingTo<T>>(value, Wide<T>(out));
      out = T(value);
    }
  }
}

}  // namespace dropblock::cpu
