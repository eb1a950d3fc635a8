// float16 on the CPU, and reading elements of any type.
#pragma once

#include "core/dtype.h"

namespace dropblock::cpu {

// An IEEE binary16 number. Conversion from float rounds to nearest, with ties to even. GCC has no
// such type on x86 before version 12.
class Half {
 public:
  Half() = default;

  explicit Half(float value) {
    const uint32_t bits = BitCast<uint32_t>(value), size = bits & 0x7FFFFFFF;
    uint32_t result;
    if (size > 0x7F800000) {
      result = 0x7E00 | (size >> 13 & 0x3FF);  // NaN
    } else if (size >= 0x47800000) {
      result = 0x7C00;  // infinity
    } else if (size < 0x38800000) {
      // The result is subnormal. Adding 0.5 does the rounding, because the last bit of that sum is
      // worth as much as the last bit of a subnormal half.
      result = BitCast<uint32_t>(BitCast<float>(size) + 0.5f) - BitCast<uint32_t>(0.5f);
    } else {
      result = (size - kBiasGap + 0xFFF + (size >> 13 & 1)) >> 13;
    }
    bits_ = uint16_t((bits >> 16 & 0x8000) | result);
  }

  operator float() const {
    const uint32_t size = bits_ & 0x7FFF;
    const uint32_t result = size >= 0x7C00  ? 0x7F800000 | size << 13
                            : size >= 0x400 ? (size << 13) + kBiasGap
                                            : BitCast<uint32_t>(size * 0x1p-24f);
    return BitCast<float>(uint32_t(bits_ & 0x8000) << 16 | result);
  }

 private:
  static constexpr uint32_t kBiasGap = (127 - 15) << 23;
  uint16_t bits_;
};

template <typename Function>
void WithType(DType dtype, Function function) {
  WithElementType<Half>(dtype, function);
}

inline double Read(ScalarArray array, int index = 0) {
  double value = 0;
  WithType(array.dtype,
           [&](auto type) { value = static_cast<decltype(type)*>(array.data)[index]; });
  return value;
}

}  // namespace dropblock::cpu
