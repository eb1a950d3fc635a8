// Steps of shape and type inference. Each refusal names the array and what it held.
#pragma once

#include "ops/operator.h"

namespace dropblock::ops {

constexpr int kUint8 = 3;  // MXNet's number

// Completes `shape` with what `expected` knows, and returns it.
Shape Unify(const char* name, Shape& shape, const Shape& expected);
int Unify(const char* name, int& type, int expected);

void RequireInputCount(size_t expected, size_t count);

// Lets an unknown type pass.
void RequireFloat(const char* name, int type);

bool IsKnown(const Sizes& sizes);

// Refuses 2^31 cells or more, which the kernels' indices cannot hold.
uint32_t CountCells(const Sizes& sizes);

}  // namespace dropblock::ops
