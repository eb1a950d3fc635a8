// Vectors of cells, for x86 processors with AVX2.
#pragma once

#include <immintrin.h>

#include "core/apply/activation.h"
#include "cpu/half.h"

// Each function that uses AVX2 carries this attribute. A compiler flag for the whole file would
// also put AVX2 into inline functions from headers, and the linker might then pick those copies for
// every caller, even on a processor without AVX2.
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

// A lane of a `chosen` vector is all ones or all zeros.
DROPBLOCK_AVX2 inline __m256 And(__m256 chosen, __m256 yes) { return _mm256_and_ps(chosen, yes); }
DROPBLOCK_AVX2 inline __m256d And(__m256d chosen, __m256d yes) {
  return _mm256_and_pd(chosen, yes);
}
DROPBLOCK_AVX2 inline __m256 Choose(__m256 chosen, __m256 yes, __m256 no) {
  return _mm256_blendv_ps(no, yes, chosen);
}
DROPBLOCK_AVX2 inline __m256d Choose(__m256d chosen, __m256d yes, __m256d no) {
  return _mm256_blendv_pd(no, yes, chosen);
}
DROPBLOCK_AVX2 inline uint32_t BitsOf(__m256 chosen) { return _mm256_movemask_ps(chosen); }
DROPBLOCK_AVX2 inline uint32_t BitsOf(__m256d chosen) { return _mm256_movemask_pd(chosen); }

template <int kRelation>
DROPBLOCK_AVX2 inline __m256 Compare(__m256 a, __m256 b) {
  return _mm256_cmp_ps(a, b, kRelation);
}
template <int kRelation>
DROPBLOCK_AVX2 inline __m256d Compare(__m256d a, __m256d b) {
  return _mm256_cmp_pd(a, b, kRelation);
}

DROPBLOCK_AVX2 inline __m256 Broadcast(float value) { return _mm256_set1_ps(value); }
DROPBLOCK_AVX2 inline __m256d Broadcast(double value) { return _mm256_set1_pd(value); }

DROPBLOCK_AVX2 inline __m256 TimesInFloat32(__m256 values, float factor) { return values * factor; }
DROPBLOCK_AVX2 inline __m256d TimesInFloat32(__m256d values, float factor) {
  return _mm256_cvtps_pd(_mm256_cvtpd_ps(values) * factor);
}

// The bits of a mask word that belong to one vector of cells, from bit `first` on. `For` expands
// them into lanes that are all ones for a kept cell, and all zeros for a dropped cell. Its argument
// only selects the type of vector.
struct KeptLanes {
  __m256i word;  // the mask word, repeated in each lane
  int first;

  DROPBLOCK_AVX2 __m256 For(__m256) const {
    const __m256i bit = _mm256_slli_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), first);
    return _mm256_castsi256_ps(_mm256_cmpeq_epi32(word & bit, bit));
  }
  DROPBLOCK_AVX2 __m256d For(__m256d) const {
    const __m256i bit = _mm256_slli_epi64(_mm256_setr_epi64x(1, 2, 4, 8), first);
    return _mm256_castsi256_pd(_mm256_cmpeq_epi64(word & bit, bit));
  }
};

// These two overloads let ApplyToCell and Leak (in core/apply) work on vectors.
template <typename Vector>
DROPBLOCK_AVX2 inline void ZeroUnless(const KeptLanes& kept, Vector& values) {
  values = And(kept.For(values), values);
}
template <typename Vector>
DROPBLOCK_AVX2 inline void ReplaceUnless(const KeptLanes& kept, Vector& values,
                                         const Vector& others) {
  values = Choose(kept.For(values), values, others);
}

// The vector version of RoundingTo. It rounds each lane as storing it in an element of type T
// would.
template <typename T>
struct RoundingLanesTo {
  DROPBLOCK_AVX2 static void Round(__m256d&) {}
  DROPBLOCK_AVX2 static void Round(__m256& values) {
    if (std::is_same_v<T, Half>) {
      values = _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
  }
};

// The vector version of Activate. It applies the activation to `values`, and returns a bit for each
// lane, which is set if the function's slope is 1 there. `slope` must be activation.SlopeFor<T>().
template <typename T, typename Vector>
DROPBLOCK_AVX2 inline uint32_t ActivateLanes(Vector& values, const Activation& activation,
                                             float slope) {
  Vector passes;
  if (activation.kind == Activation::kRelu) {
    passes = activation.zeroes_nan ? Compare<_CMP_GT_OQ>(values, Vector{})
                                   : Compare<_CMP_NLE_UQ>(values, Vector{});
    values = And(passes, values);
    return BitsOf(passes);
  }
  if (!activation.is_first) RoundingLanesTo<T>::Round(values);
  if (activation.kind == Activation::kLeaky) {
    passes = Compare<_CMP_GT_OQ>(values, Vector{});
    values = Choose(passes, values, TimesInFloat32(values, slope));
  } else {
    const Vector low = Broadcast(Wide<T>(activation.low)),
                 high = Broadcast(Wide<T>(activation.high));
    const Vector not_above = Compare<_CMP_NGT_UQ>(values, high),
                 not_below = Compare<_CMP_NLT_UQ>(values, low);
    passes = And(not_above, not_below);
    values = Choose(not_above, Choose(not_below, values, low), high);
  }
  if (activation.is_first) RoundingLanesTo<T>::Round(values);
  return BitsOf(passes);
}

}  // namespace dropblock::cpu::avx2
