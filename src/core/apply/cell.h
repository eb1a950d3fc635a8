// The arithmetic on a cell, which is one element of a tensor. The scalar, AVX2 and CUDA kernels all
// use it.
#pragma once

#include <type_traits>

#include "core/arithmetic.h"

namespace dropblock {

// The type that elements of type T are computed in.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Rounds a value as storing it in an element of type T would. A fused pass rounds wherever separate
// passes would store, so that both give the same results. Vector code has its own version of this
// struct.
template <typename T>
struct RoundingTo {
  DROPBLOCK_INLINE static void Round(Wide<T>& value) { value = Wide<T>(T(value)); }
};

// Sets `value` to zero unless the cell is kept. Multiplying by the mask would instead leave NaN
// where a dropped cell held NaN or infinity. Vector code overloads this for its own type of `kept`.
template <typename Value>
DROPBLOCK_INLINE void ZeroUnless(bool kept, Value& value) {
  value = kept ? value : 0;
}

// Sets `value` to `other` unless `kept` is true. Vector code overloads this function too.
template <typename Value>
DROPBLOCK_INLINE void ReplaceUnless(bool kept, Value& value, const Value& other) {
  value = kept ? value : other;
}

// Computes value = (kept ? value * scale : 0).
//
// `Value` is a Wide type or a vector of such values. It is passed by reference, because a function
// that is not itself compiled for AVX2 cannot take or return such a vector.
template <typename Value, typename Scale, typename Kept>
DROPBLOCK_INLINE void ApplyToCell(Value& value, Scale scale, const Kept& kept) {
  value = value * scale;
  ZeroUnless(kept, value);
}

// Computes value = stored + value. It first rounds `value`, as if that had been stored too.
template <typename Rounding, typename Value>
DROPBLOCK_INLINE void AddToCell(Value& value, const Value& stored) {
  Rounding::Round(value);
  value = stored + value;
}

}  // namespace dropblock
