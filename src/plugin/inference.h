// Steps of shape and type inference. Each refusal names the array and what it held.
#pragma once

#include "plugin/operator.h"

namespace dropblock::plugin {

constexpr int kUint8 = 3;  // MXNet's number

// Completes `shape` with what `expected` knows, and returns it.
Shape Unify(const char* name, Shape& shape, const Shape& expected);
int Unify(const char* name, int& type, int expected);

void RequireInputCount(size_t expected, size_t count);

// Lets an unknown type pass.
void RequireFloat(const char* name, int type);

// For an operator whose outputs are like `data`, but for the state at their end.
bool InferPassTypes(int& data, std::vector<int>& outputs);

bool IsKnown(const Sizes& sizes);

// Refuses 2^31 cells or more, which the kernels' indices cannot hold.
uint32_t CountCells(const Sizes& sizes);

}  // namespace dropblock::plugin
