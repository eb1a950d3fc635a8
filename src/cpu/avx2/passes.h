// The passes over a tensor with AVX2. They take 32 cells at a time, which is one word of the mask.
#pragma once

#include "cpu/avx2/lanes.h"
#include "cpu/fused.h"

namespace dropblock::cpu::avx2 {

DROPBLOCK_INLINE uint32_t WordAt(const uint8_t* mask, size_t cell) {
  uint32_t word = ~0u;
  if (mask) memcpy(&word, mask + cell / 8, sizeof(word));
  return word;
}

// Loads the vector that begins at cell `i` of the 32 cells from `word` on, and prefetches later
// cells.
template <typename T>
DROPBLOCK_AVX2 inline auto LoadStreaming(const T* word, int i) {
  // The hardware's prefetcher stops at the end of each 4 KB page, so this code runs ahead of it.
  constexpr size_t kPrefetchBytes = 2048;
  if (i * sizeof(T) % 64 == 0) {
    __builtin_prefetch(reinterpret_cast<const char*>(word + i) + kPrefetchBytes, 0, 2);
  }
  return Load(word + i);
}

// Computes out = (kept ? in * scale : 0) for the cells from `begin` to `end`, which must be whole
// mask words.
template <typename T, bool kAccumulate, bool kBypassCache>
DROPBLOCK_AVX2 void ApplyWords(const CellRange range, size_t begin, size_t end) {
  const T* in = static_cast<const T*>(range.params.in);
  T* out = static_cast<T*>(range.params.out);
  const auto scale = Wide<T>(range.scale);
  for (size_t cell = begin; cell < end; cell += 32) {
    const __m256i bits = _mm256_set1_epi32(WordAt(range.mask, cell));
    DROPBLOCK_UNROLL
    for (int i = 0; i < 32; i += kWidth<T>) {
      auto values = LoadStreaming(in + cell, i);
      ApplyToCell(values, scale, KeptLanes{bits, i});
      if (kAccumulate) AddToCell<RoundingLanesTo<T>>(values, Load(out + cell + i));
      Store(out + cell + i, values, kBypassCache);
    }
  }
  if (kBypassCache) _mm_sfence();
}

// Computes the formula of FusedForwardParams, for a range of whole mask words.
template <typename T, int kTerms>
DROPBLOCK_AVX2 void FusedForwardWords(const ForwardRange range, size_t begin, size_t end) {
  const FusedForwardParams& params = range.params;
  const Activation activation = params.activation;
  const float slope = activation.SlopeFor<T>();
  for (size_t cell = begin; cell < end; cell += 32) {
    uint32_t words[kTerms], passing = 0;
    for (int term = 0; term < kTerms; ++term) words[term] = WordAt(range.masks[term], cell);
    DROPBLOCK_UNROLL
    for (int i = 0; i < 32; i += kWidth<T>) {
      decltype(Load(static_cast<T*>(params.out))) values[kTerms];
      DROPBLOCK_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        values[term] = LoadStreaming(static_cast<const T*>(params.terms[term].in) + cell, i);
        if (term == 0 && activation.is_first) {
          passing |= ActivateLanes<T>(values[0], activation, slope) << i;
        }
        ApplyToCell(values[term], Wide<T>(range.scales[term]),
                    KeptLanes{_mm256_set1_epi32(words[term]), i});
      }
      if constexpr (kTerms > 1) {
        RoundingLanesTo<T>::Round(values[1]);
        AddToCell<RoundingLanesTo<T>>(values[0], values[1]);
      }
      if (activation.IsLast()) passing |= ActivateLanes<T>(values[0], activation, slope) << i;
      Store(static_cast<T*>(params.out) + cell + i, values[0]);
    }
    if (!params.keeps_states) continue;
    if (activation.kind == Activation::kLeaky) params.signs.mask[cell / 32] = passing;
    for (int term = 0; term < kTerms && activation.Gates(term); ++term) {
      params.terms[term].state.mask[cell / 32] = words[term] & passing;
    }
  }
}

// Computes the formula of FusedBackwardParams, for a range of whole mask words.
template <typename T, int kTerms>
DROPBLOCK_AVX2 void FusedBackwardWords(const BackwardRange range, size_t begin, size_t end) {
  const FusedBackwardParams& params = range.params;
  const Activation activation = params.activation;
  const Wide<T> slope = activation.SlopeFor<T>();
  using Rounding = RoundingLanesTo<T>;
  for (size_t cell = begin; cell < end; cell += 32) {
    const __m256i signs = _mm256_set1_epi32(WordAt(range.signs, cell));
    __m256i bits[kTerms];
    for (int term = 0; term < kTerms; ++term) {
      bits[term] = _mm256_set1_epi32(WordAt(range.masks[term], cell));
    }
    DROPBLOCK_UNROLL
    for (int i = 0; i < 32; i += kWidth<T>) {
      auto gradient = LoadStreaming(static_cast<const T*>(params.in) + cell, i);
      if (params.addend) {
        gradient += LoadStreaming(static_cast<const T*>(params.addend) + cell, i);
        Rounding::Round(gradient);
      }
      const KeptLanes positive{signs, i};
      if (activation.LeaksLast()) Leak<Rounding>(gradient, slope, positive, false);
      DROPBLOCK_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        T* out = static_cast<T*>(params.terms[term].out) + cell + i;
        auto values = gradient;
        ApplyToCell(values, Wide<T>(range.scales[term]), KeptLanes{bits[term], i});
        if (term == 0 && activation.LeaksFirst()) Leak<Rounding>(values, slope, positive, true);
        if (params.terms[term].accumulate) AddToCell<Rounding>(values, Load(out));
        Store(out, values);
      }
    }
  }
}

// Calls the vector function `words` on the part of the range that is whole mask words, and the
// scalar function `cells` on the cells that are left over at each end.
template <typename Range>
void InWordsAndCells(const Range& range, void (*words)(Range, size_t, size_t),
                     void (*cells)(Range, size_t, size_t)) {
  const uint32_t begin = Min(CeilDiv(range.begin, 32u) * 32, range.end);
  const uint32_t end = Max(range.end / 32 * 32, begin);
  cells(range, range.begin, begin);
  words(range, begin, end);
  cells(range, end, range.end);
}

inline void ApplyRange(const CellRange& range) {
  const bool bypass = range.bypass_cache && reinterpret_cast<uintptr_t>(range.params.out) % 64 == 0;
  WithType(range.params.dtype, [&](auto type) {
    using T = decltype(type);
    const auto words = range.params.accumulate ? ApplyWords<T, true, false>
                       : bypass                ? ApplyWords<T, false, true>
                                               : ApplyWords<T, false, false>;
    InWordsAndCells(range, words, ApplyCells<T>);
  });
}

inline void FusedForwardRange(const ForwardRange& range) {
  WithType(range.params.dtype, [&](auto type) {
    using T = decltype(type);
    const auto words = range.params.count > 1 ? FusedForwardWords<T, 2> : FusedForwardWords<T, 1>;
    InWordsAndCells(range, words, FusedForwardCells<T>);
  });
}

inline void FusedBackwardRange(const BackwardRange& range) {
  WithType(range.params.dtype, [&](auto type) {
    using T = decltype(type);
    const auto words = range.params.count > 1 ? FusedBackwardWords<T, 2> : FusedBackwardWords<T, 1>;
    InWordsAndCells(range, words, FusedBackwardCells<T>);
  });
}

}  // namespace dropblock::cpu::avx2
