// Vectors of cells, for x86 processors with AVX2.
#pragma once

#include <immintrin.h>

#include "core/apply/cell.h"
#include "cpu/half.h"

// Set on each function. A compiler flag for the whole file would also put AVX2 into inline
// functions from headers, and the linker might then pick those copies for every caller.
#define DROPBLOCK_AVX2 __attribute__((target("avx2,f16c,popcnt,bmi,bmi2")))

namespace dropblock::cpu::avx2 {

template <typename T>
constexpr int kWidth = 32 / sizeof(Wide<T>);

DROPBLOCK_AVX2 inline __m256d Load(const double* from) { return _mm256_loadu_pd(from); }
DROPBLOCK_AVX2 inline __m256 Load(const float* from) { return _mm256_loadu_ps(from); }
DROPBLOCK_AVX2 inline __m256 Load(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

DROPBLOCK_AVX2 inline void Store(double* to, __m256d values, bool bypass_cache = false) {
  bypass_cache ? _mm256_stream_pd(to, values) : _mm256_storeu_pd(to, values);
}
DROPBLOCK_AVX2 inline void Store(float* to, __m256 values, bool bypass_cache = false) {
  bypass_cache ? _mm256_stream_ps(to, values) : _mm256_storeu_ps(to, values);
}
DROPBLOCK_AVX2 inline void Store(Half* to, __m256 values, bool bypass_cache = false) {
  const __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  __m128i* lanes = reinterpret_cast<__m128i*>(to);
  bypass_cache ? _mm_stream_si128(lanes, halves) : _mm_storeu_si128(lanes, halves);
}

// The bits of a mask word, from bit `first` on, for a vector of cells.
struct KeptLanes {
  __m256i word;  // in each lane
  int first;
};

// For ApplyToCell.
DROPBLOCK_AVX2 inline void ZeroUnless(const KeptLanes& kept, __m256& values) {
  const __m256i bit = _mm256_slli_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), kept.first);
  values = _mm256_and_ps(values, _mm256_castsi256_ps(_mm256_cmpeq_epi32(kept.word & bit, bit)));
}
DROPBLOCK_AVX2 inline void ZeroUnless(const KeptLanes& kept, __m256d& values) {
  const __m256i bit = _mm256_slli_epi64(_mm256_setr_epi64x(1, 2, 4, 8), kept.first);
  values = _mm256_and_pd(values, _mm256_castsi256_pd(_mm256_cmpeq_epi64(kept.word & bit, bit)));
}

// As RoundingTo.
template <typename T>
struct RoundingLanesTo {
  DROPBLOCK_AVX2 static void Round(__m256d&) {}
  DROPBLOCK_AVX2 static void Round(__m256& values) {
    if (std::is_same_v<T, Half>) {
      values = _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
  }
};

// As Rectify, with a bit for each lane.
DROPBLOCK_AVX2 inline uint32_t RectifyLanes(__m256& values, bool zeroes_nan) {
  const __m256 passes = zeroes_nan ? _mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_GT_OQ)
                                   : _mm256_cmp_ps(values, _mm256_setzero_ps(), _CMP_NLE_UQ);
  values = _mm256_and_ps(values, passes);
  return _mm256_movemask_ps(passes);
}
DROPBLOCK_AVX2 inline uint32_t RectifyLanes(__m256d& values, bool zeroes_nan) {
  const __m256d passes = zeroes_nan ? _mm256_cmp_pd(values, _mm256_setzero_pd(), _CMP_GT_OQ)
                                    : _mm256_cmp_pd(values, _mm256_setzero_pd(), _CMP_NLE_UQ);
  values = _mm256_and_pd(values, passes);
  return _mm256_movemask_pd(passes);
}

}  // namespace dropblock::cpu::avx2
