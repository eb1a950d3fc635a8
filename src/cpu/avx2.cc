// The inner loops for x86 processors with AVX2.
#include "cpu/kernels.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

// Set on each function. A compiler flag for the whole file would also put AVX2 into inline
// functions from headers, and the linker might then pick those copies for every caller.
#define DROPBLOCK_AVX2 __attribute__((target("avx2,f16c,popcnt,bmi,bmi2")))

namespace dropblock::cpu {
namespace {

// Four Philox counters, in the low halves of 64-bit lanes. Multiplying ignores the high halves.
struct FourCounters {
  __m256i x, y, z, w;

  DROPBLOCK_AVX2 void Round(__m256i key_low, __m256i key_high) {
    const __m256i a = _mm256_mul_epu32(x, _mm256_set1_epi64x(kPhiloxMultiplierX));
    const __m256i b = _mm256_mul_epu32(z, _mm256_set1_epi64x(kPhiloxMultiplierZ));
    x = Swap(b) ^ (y ^ key_low);
    y = b;
    z = Swap(a) ^ (w ^ key_high);
    w = a;
  }

  DROPBLOCK_AVX2 static __m256i Swap(__m256i halves) { return _mm256_shuffle_epi32(halves, 0xB1); }
};

DROPBLOCK_AVX2 __m256i LoadLanes(const uint32_t* from) {
  return _mm256_load_si256(reinterpret_cast<const __m256i*>(from));
}

DROPBLOCK_AVX2 void Interleave(__m256i even, __m256i odd, uint32_t* to) {
  _mm256_store_si256(reinterpret_cast<__m256i*>(to),
                     _mm256_blend_epi32(even, FourCounters::Swap(odd), 0xAA));
}

DROPBLOCK_AVX2 __attribute__((noinline)) void PhiloxLanes(const PhiloxCounters& counters,
                                                          uint32_t count, uint32_t index,
                                                          uint64_t key, PhiloxOutputs* outputs) {
  for (size_t i = 0; i < count; i += kLanes) {
    FourCounters even{LoadLanes(counters.chunk + i), _mm256_set1_epi32(index),
                      LoadLanes(counters.stream_low + i), LoadLanes(counters.stream_high + i)};
    FourCounters odd{FourCounters::Swap(even.x), even.y, FourCounters::Swap(even.z),
                     FourCounters::Swap(even.w)};
    __m256i low = _mm256_set1_epi32(uint32_t(key)), high = _mm256_set1_epi32(uint32_t(key >> 32));
    DROPBLOCK_UNROLL
    for (int round = 0; round < kPhiloxRounds; ++round) {
      even.Round(low, high);
      odd.Round(low, high);
      low = _mm256_add_epi32(low, _mm256_set1_epi32(kPhiloxKeyStepLow));
      high = _mm256_add_epi32(high, _mm256_set1_epi32(kPhiloxKeyStepHigh));
    }
    Interleave(even.x, odd.x, outputs->x + i);
    Interleave(even.y, odd.y, outputs->y + i);
    Interleave(even.z, odd.z, outputs->z + i);
    Interleave(even.w, odd.w, outputs->w + i);
  }
}

DROPBLOCK_AVX2 __attribute__((flatten)) void Rasterize(const Tile& tile) {
  Rasterizer(tile, PhiloxLanes).Rasterize();
}

DROPBLOCK_AVX2 void Transpose(const Transposition& job) { Transposer(job).Run(); }

DROPBLOCK_AVX2 uint32_t Count(const uint32_t* mask, uint32_t begin, uint32_t end) {
  return CountKept(mask, begin, end);
}

DROPBLOCK_AVX2 __m256d Load(const double* from) { return _mm256_loadu_pd(from); }
DROPBLOCK_AVX2 __m256 Load(const float* from) { return _mm256_loadu_ps(from); }
DROPBLOCK_AVX2 __m256 Load(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

DROPBLOCK_AVX2 void Store(double* to, __m256d values, bool bypass_cache) {
  bypass_cache ? _mm256_stream_pd(to, values) : _mm256_storeu_pd(to, values);
}
DROPBLOCK_AVX2 void Store(float* to, __m256 values, bool bypass_cache) {
  bypass_cache ? _mm256_stream_ps(to, values) : _mm256_storeu_ps(to, values);
}
DROPBLOCK_AVX2 void Store(Half* to, __m256 values, bool bypass_cache) {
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
DROPBLOCK_AVX2 void ZeroUnless(const KeptLanes& kept, __m256& values) {
  const __m256i bit = _mm256_slli_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), kept.first);
  values = _mm256_and_ps(values, _mm256_castsi256_ps(_mm256_cmpeq_epi32(kept.word & bit, bit)));
}
DROPBLOCK_AVX2 void ZeroUnless(const KeptLanes& kept, __m256d& values) {
  const __m256i bit = _mm256_slli_epi64(_mm256_setr_epi64x(1, 2, 4, 8), kept.first);
  values = _mm256_and_pd(values, _mm256_castsi256_pd(_mm256_cmpeq_epi64(kept.word & bit, bit)));
}

// The hardware's prefetcher stops at each 4 KB page; this runs ahead of it.
constexpr size_t kPrefetchBytes = 2048;

// out = (kept ? in * scale : 0), for the whole mask words from cell `begin` to cell `end`.
template <typename T, bool kAccumulate, bool kBypassCache>
DROPBLOCK_AVX2 void ApplyWords(const CellRange range, size_t begin, size_t end) {
  constexpr int kWidth = 32 / sizeof(Wide<T>);
  const T* in = static_cast<const T*>(range.params.in);
  T* out = static_cast<T*>(range.params.out);
  const auto scale = Wide<T>(range.scale);
  for (size_t cell = begin; cell < end; cell += 32) {
    uint32_t word = ~0u;
    if (range.mask) memcpy(&word, range.mask + cell / 8, sizeof(word));
    const __m256i bits = _mm256_set1_epi32(word);
    DROPBLOCK_UNROLL
    for (int i = 0; i < 32; i += kWidth) {
      if (i * sizeof(T) % 64 == 0) {
        __builtin_prefetch(reinterpret_cast<const char*>(in + cell + i) + kPrefetchBytes, 0, 2);
      }
      auto values = Load(in + cell + i);
      const auto earlier = kAccumulate ? Load(out + cell + i) : values;
      ApplyToCell<kAccumulate>(values, scale, KeptLanes{bits, i}, earlier);
      Store(out + cell + i, values, kBypassCache);
    }
  }
  if (kBypassCache) _mm_sfence();
}

void ApplyRange(const CellRange& range) {
  WithType(range.params.dtype, [&](auto type) {
    using T = decltype(type);
    const uint32_t begin = Min(CeilDiv(range.begin, 32u) * 32, range.end);
    const uint32_t end = Max(range.end / 32 * 32, begin);
    ApplyCells<T>(range, range.begin, begin);
    if (range.params.accumulate) {
      ApplyWords<T, true, false>(range, begin, end);
    } else if (range.bypass_cache && reinterpret_cast<uintptr_t>(range.params.out) % 64 == 0) {
      ApplyWords<T, false, true>(range, begin, end);
    } else {
      ApplyWords<T, false, false>(range, begin, end);
    }
    ApplyCells<T>(range, end, range.end);
  });
}

bool HasF16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

}  // namespace

const Kernels* Avx2Kernels() {
  static const Kernels kernels{"avx2", Rasterize, Transpose, Count, ApplyRange};
  static const bool supported =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && HasF16c();
  return supported ? &kernels : nullptr;
}

}  // namespace dropblock::cpu

#else

const dropblock::cpu::Kernels* dropblock::cpu::Avx2Kernels() { return nullptr; }

#endif
