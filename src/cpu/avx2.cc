#include "cpu/kernels.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

// Marking functions, not the file, keeps AVX2 out of the inline functions that all files share.
#define DROPBLOCK_AVX2 __attribute__((target("avx2,f16c,popcnt,bmi,bmi2")))

namespace dropblock::cpu {
namespace {

// Four counters in the low halves of 64-bit lanes; multiplying ignores the high halves.
struct Quad {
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
                     _mm256_blend_epi32(even, Quad::Swap(odd), 0xAA));
}

DROPBLOCK_AVX2 __attribute__((noinline)) void DrawLanes(const Counters& counters, uint32_t count,
                                                        uint32_t index, uint64_t key,
                                                        Draws* draws) {
  for (size_t i = 0; i < count; i += kLanes) {
    Quad even{LoadLanes(counters.chunk + i), _mm256_set1_epi32(index),
              LoadLanes(counters.stream_low + i), LoadLanes(counters.stream_high + i)};
    Quad odd{Quad::Swap(even.x), even.y, Quad::Swap(even.z), Quad::Swap(even.w)};
    __m256i low = _mm256_set1_epi32(uint32_t(key)), high = _mm256_set1_epi32(uint32_t(key >> 32));
    DROPBLOCK_UNROLL
    for (int round = 0; round < kPhiloxRounds; ++round) {
      even.Round(low, high);
      odd.Round(low, high);
      low = _mm256_add_epi32(low, _mm256_set1_epi32(kPhiloxKeyStepLow));
      high = _mm256_add_epi32(high, _mm256_set1_epi32(kPhiloxKeyStepHigh));
    }
    Interleave(even.x, odd.x, draws->x + i);
    Interleave(even.y, odd.y, draws->y + i);
    Interleave(even.z, odd.z, draws->z + i);
    Interleave(even.w, odd.w, draws->w + i);
  }
}

DROPBLOCK_AVX2 __attribute__((flatten)) void Paint(const Tile& tile) {
  Painter(tile, DrawLanes).Paint();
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

// Zeroes each lane whose bit, counting from bit `first` of the words in `bits`, is clear.
DROPBLOCK_AVX2 __m256 Select(__m256 values, __m256i bits, int first) {
  const __m256i wanted = _mm256_slli_epi32(_mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128), first);
  return _mm256_and_ps(values, _mm256_castsi256_ps(_mm256_cmpeq_epi32(bits & wanted, wanted)));
}
DROPBLOCK_AVX2 __m256d Select(__m256d values, __m256i bits, int first) {
  const __m256i wanted = _mm256_slli_epi64(_mm256_setr_epi64x(1, 2, 4, 8), first);
  return _mm256_and_pd(values, _mm256_castsi256_pd(_mm256_cmpeq_epi64(bits & wanted, wanted)));
}

// The hardware's prefetcher stops at each 4 KB page; this runs ahead of it.
constexpr size_t kPrefetchBytes = 2048;

// Whole mask words, from `begin` to `end`.
template <typename T, bool kAccumulate, bool kBypassCache>
DROPBLOCK_AVX2 void ApplyWords(const Stretch stretch, size_t begin, size_t end) {
  constexpr int kWidth = 32 / sizeof(Wide<T>);
  const T* in = static_cast<const T*>(stretch.pass.in);
  T* out = static_cast<T*>(stretch.pass.out);
  const auto scale = Wide<T>(stretch.scale);
  for (size_t cell = begin; cell < end; cell += 32) {
    uint32_t word = ~0u;
    if (stretch.mask) memcpy(&word, stretch.mask + cell / 8, sizeof(word));
    const __m256i bits = _mm256_set1_epi32(word);
    DROPBLOCK_UNROLL
    for (int i = 0; i < 32; i += kWidth) {
      if (i * sizeof(T) % 64 == 0) {
        __builtin_prefetch(reinterpret_cast<const char*>(in + cell + i) + kPrefetchBytes, 0, 2);
      }
      const auto values = Select(Load(in + cell + i) * scale, bits, i);
      Store(out + cell + i, kAccumulate ? Load(out + cell + i) + values : values, kBypassCache);
    }
  }
  if (kBypassCache) _mm_sfence();
}

void Apply(const Stretch& stretch) {
  WithType(stretch.pass.dtype, [&](auto type) {
    using T = decltype(type);
    const uint32_t begin = Min(CeilDiv(stretch.begin, 32u) * 32, stretch.end);
    const uint32_t end = Max(stretch.end / 32 * 32, begin);
    ApplyCells<T>(stretch, stretch.begin, begin);
    if (stretch.pass.accumulate) {
      ApplyWords<T, true, false>(stretch, begin, end);
    } else if (stretch.bypass_cache && reinterpret_cast<uintptr_t>(stretch.pass.out) % 64 == 0) {
      ApplyWords<T, false, true>(stretch, begin, end);
    } else {
      ApplyWords<T, false, false>(stretch, begin, end);
    }
    ApplyCells<T>(stretch, end, stretch.end);
  });
}

bool HasF16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

}  // namespace

const Kernels* Avx2Kernels() {
  static const Kernels kernels{"avx2", Paint, Transpose, Count, Apply};
  static const bool supported =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && HasF16c();
  return supported ? &kernels : nullptr;
}

}  // namespace dropblock::cpu

#else

const dropblock::cpu::Kernels* dropblock::cpu::Avx2Kernels() { return nullptr; }

#endif
