// Integer helpers that compile for the host and for the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define DROPBLOCK_INLINE __host__ __device__ __forceinline__
#else
// These functions are always inlined, so that the body is compiled for AVX2 wherever its caller is.
#define DROPBLOCK_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define DROPBLOCK_UNROLL _Pragma("unroll")
#define DROPBLOCK_ROLLED _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define DROPBLOCK_UNROLL
#define DROPBLOCK_ROLLED
#else
#define DROPBLOCK_UNROLL _Pragma("GCC unroll 32")
#define DROPBLOCK_ROLLED
#endif

namespace dropblock {

template <typename T>
DROPBLOCK_INLINE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
DROPBLOCK_INLINE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
DROPBLOCK_INLINE constexpr T CeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

template <typename To, typename From>
DROPBLOCK_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Returns the upper half of the 64-bit product.
DROPBLOCK_INLINE uint32_t HighProduct(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return uint32_t(uint64_t{a} * b >> 32);
#endif
}

// Returns the index of the lowest set bit. `word` must not be zero.
DROPBLOCK_INLINE uint32_t LowestSetBit(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __ffs(word) - 1;
#else
  return __builtin_ctz(word);
#endif
}

// Returns the index of the highest set bit. `word` must not be zero.
DROPBLOCK_INLINE uint32_t HighestSetBit(uint32_t word) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(word);
#else
  return 31 - __builtin_clz(word);
#endif
}

// Returns a word whose lowest `count` bits are set. A `count` of 32 or more sets every bit.
DROPBLOCK_INLINE uint32_t LowBits(uint32_t count) { return count >= 32 ? ~0u : (1u << count) - 1; }

// A fixed divisor. It divides numbers below 2^31 exactly, by a multiplication and a shift.
struct Divisor {
  uint32_t value = 1;
  uint32_t multiplier = 1u << 31;
  uint32_t shift = 0;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor) {
    shift = divisor > 1 ? HighestSetBit(divisor - 1) + 1 : 0;
    multiplier = uint32_t(CeilDiv<uint64_t>(uint64_t{1} << (31 + shift), divisor));
  }

  DROPBLOCK_INLINE uint32_t Divide(uint32_t number) const {
    return HighProduct(2 * number, multiplier) >> shift;
  }
};

}  // namespace dropblock
