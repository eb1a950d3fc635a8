// The inner loops for x86 processors with AVX2.
#include "cpu/kernels.h"

#ifdef __x86_64__

#include <cpuid.h>

#include "cpu/avx2/passes.h"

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

bool HasF16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

}  // namespace

const Kernels* Avx2Kernels() {
  static const Kernels kernels{"avx2",
                               Rasterize,
                               Transpose,
                               Count,
                               avx2::ApplyRange,
                               avx2::FusedForwardRange,
                               avx2::FusedBackwardRange};
  static const bool supported =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") && HasF16c();
  return supported ? &kernels : nullptr;
}

}  // namespace dropblock::cpu

#else

const dropblock::cpu::Kernels* dropblock::cpu::Avx2Kernels() { return nullptr; }

#endif
