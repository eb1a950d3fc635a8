// The element types.
#pragma once

#include <cstddef>

#include "core/arithmetic.h"

namespace dropblock {

enum class DType { kFloat32, kFloat64, kFloat16 };  // numbered as in MXNet

DROPBLOCK_INLINE constexpr size_t SizeOf(DType dtype) {
  return dtype == DType::kFloat16 ? 2 : dtype == DType::kFloat32 ? 4 : 8;
}

// Calls `function` with a value of the element type. Each device has its own type for float16.
template <typename Half, typename Function>
void WithElementType(DType dtype, Function function) {
  if (dtype == DType::kFloat16) return function(Half());
  if (dtype == DType::kFloat32) return function(float());
  return function(double());
}

// A small array of any element type, such as a rate input. `data` is null if the array is absent.
struct ScalarArray {
  void* data;
  DType dtype;
};

}  // namespace dropblock
