#include "ops/inference.h"

#include <algorithm>
#include <iterator>

#include "core/dtype.h"

namespace dropblock::ops {
namespace {

std::string TypeName(int type) {
  static const char* const kNames[] = {"float32", "float64", "float16", "uint8", "int32",
                                       "int8",    "int64",   "bool",    "int16", "uint16",
                                       "uint32",  "uint64",  "bfloat16"};
  return size_t(type) < std::size(kNames) ? kNames[type] : "type " + std::to_string(type);
}

}  // namespace

Shape Unify(const char* name, Shape& shape, const Shape& expected) {
  if (!shape || !expected) return shape = shape ? shape : expected;
  const auto agree = [](int64_t a, int64_t b) { return a < 0 || b < 0 || a == b; };
  if (!std::equal(shape->begin(), shape->end(), expected->begin(), expected->end(), agree)) {
    Refuse(name + (" must have shape " + FormatTuple(*expected)) + ", got " + FormatTuple(*shape));
  }
  for (size_t i = 0; i < shape->size(); ++i) (*shape)[i] = Max((*shape)[i], (*expected)[i]);
  return shape;
}

int Unify(const char* name, int& type, int expected) {
  if (type != kUnknownType && expected != kUnknownType && type != expected) {
    Refuse(name + (" must be " + TypeName(expected)) + ", got " + TypeName(type));
  }
  return type = Max(type, expected);
}

void RequireInputCount(size_t expected, size_t count) {
  if (count == expected) return;
  Refuse("expected " + std::to_string(expected) + " input arrays, got " + std::to_string(count));
}

void RequireFloat(const char* name, int type) {
  if (type > int(DType::kFloat16)) {
    Refuse(name + (" must be float16, float32 or float64, got " + TypeName(type)));
  }
}

bool IsKnown(const Sizes& sizes) {
  return std::all_of(sizes.begin(), sizes.end(), [](int64_t size) { return size >= 0; });
}

uint32_t CountCells(const Sizes& sizes) {
  constexpr int64_t kLimit = int64_t{1} << 31;
  int64_t cells = 1;
  for (int64_t size : sizes) cells = Min(cells * Min(size, kLimit), kLimit);
  if (cells == kLimit) {
    Refuse("data must have fewer than 2**31 cells, got shape " + FormatTuple(sizes));
  }
  return cells;
}

}  // namespace dropblock::ops
