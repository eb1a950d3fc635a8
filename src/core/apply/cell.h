// The arithmetic on a cell, for the scalar, AVX2 and CUDA kernels alike.
#pragma once

#include <type_traits>

#include "core/arithmetic.h"

namespace dropblock {

// The type that elements of type T are computed in.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Not a product with the mask, which would leave NaN where a dropped cell held NaN or infinity.
// Vector code overloads this for its own type of `kept`.
template <typename Value>
DROPBLOCK_INLINE void ZeroUnless(bool kept, Value& value) {
  value = kept ? value : 0;
}

// value = (kept ? value * scale : 0), plus `earlier` with kAccumulate.
//
// `Value` is a Wide type or a vector of one. It is passed by reference, as a function that is not
// itself compiled for AVX2 cannot take or return such a vector.
template <bool kAccumulate, typename Value, typename Scale, typename Kept>
DROPBLOCK_INLINE void ApplyToCell(Value& value, Scale scale, const Kept& kept,
                                  const Value& earlier) {
  value = value * scale;
  ZeroUnless(kept, value);
  if (kAccumulate) value = earlier + value;
}

}  // namespace dropblock
