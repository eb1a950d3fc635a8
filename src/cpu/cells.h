// The element types, and the pass over the tensor one cell at a time.
#pragma once

#include "core/problem.h"

namespace dropblock::cpu {

// IEEE binary16, rounding to nearest even. Compilers before GCC 12 have no such type on x86.
class Half {
 public:
  Half() = default;

  explicit Half(float value) {
    const uint32_t bits = BitCast<uint32_t>(value), size = bits & 0x7FFFFFFF;
    uint32_t result;
    if (size > 0x7F800000) {
      result = 0x7E00 | (size >> 13 & 0x3FF);  // NaN
    } else if (size >= 0x47800000) {
      result = 0x7C00;
    } else if (size < 0x38800000) {
      // Adding 0.5 leaves a float whose last place is that of a subnormal half.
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

template <typename T>
using Wide = decltype(T() * 1.0f);

// Calls `function` with a value of the element type.
template <typename Function>
DROPBLOCK_INLINE void WithType(DType dtype, Function function) {
  if (dtype == DType::kFloat16) return function(Half());
  if (dtype == DType::kFloat32) return function(float());
  return function(double());
}

// A part of a pass in which all cells share a scale.
struct Stretch {
  Pass pass;
  const uint8_t* mask;  // null keeps every cell
  double scale;
  uint32_t begin, end;
  bool bypass_cache;

  DROPBLOCK_INLINE uint32_t MaskByte(size_t cell) const { return mask ? mask[cell / 8] : 0xFF; }
};

template <typename T>
DROPBLOCK_INLINE void ApplyCells(const Stretch stretch, size_t begin, size_t end) {
  const T* in = static_cast<const T*>(stretch.pass.in);
  T* out = static_cast<T*>(stretch.pass.out);
  const auto scale = Wide<T>(stretch.scale);
  for (size_t cell = begin; cell < end; ++cell) {
    const Wide<T> value = stretch.MaskByte(cell) >> cell % 8 & 1 ? in[cell] * scale : 0;
    out[cell] = T(stretch.pass.accumulate ? out[cell] + value : value);
  }
}

}  // namespace dropblock::cpu
