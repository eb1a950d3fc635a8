// Steps of shape and type inference. Each refusal names the array and what it held.
#pragma once

#include "ops/operator.h"

namespace dropblock::ops {

constexpr int kUint8 = 3, kInt32 = 4;  // MXNet's numbers
// MXNet's memory planner takes every element for four bytes. An array of bytes would be given a
// buffer that is far too large.
constexpr int kStateType = kInt32;

// Completes `shape` with what `expected` knows, and returns it.
Shape Unify(const char* name, Shape& shape, const Shape& expected);
int Unify(const char* name, int& type, int expected);

// Makes all tensors of cells agree with the first input, on their shape or on their type.
template <typename Value>
void UnifyData(const Operator& op, std::vector<Value>& in, std::vector<Value>& out) {
  // The second round passes on what a later array knew.
  for (int round = 0; round < 2; ++round) {
    for (size_t i = 1; i < op.inputs.size(); ++i) {
      if (op.inputs[i]->role == Role::kData) in[0] = Unify(op.inputs[i]->name, in[i], in[0]);
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) {
      if (op.outputs[i]->role != Role::kState) in[0] = Unify("out", out[i], in[0]);
    }
  }
}

void RequireInputCount(size_t expected, size_t count);

// Lets an unknown type pass.
void RequireFloat(const char* name, int type);

bool IsKnown(const Sizes& sizes);

// Refuses 2^31 cells or more, which the kernels' indices cannot hold.
uint32_t CountCells(const Sizes& sizes);

}  // namespace dropblock::ops
