// Helpers for shape and type inference. Each error names the array and its bad shape or type.
#pragma once

#include "ops/operator.h"

namespace dropblock::ops {

constexpr int kUint8 = 3, kInt32 = 4;  // MXNet's numbers for these types
// A state is an array of int32, because MXNet's memory planner assumes four bytes for every
// element. An array of bytes would be given a buffer that is far too large.
constexpr int kStateType = kInt32;

// These fill in the unknown parts of `shape` or `type` from `expected`, and return the result. They
// refuse a mismatch.
Shape Unify(const char* name, Shape& shape, const Shape& expected);
int Unify(const char* name, int& type, int expected);

// Makes every kData input, and every output except the state, agree with the first input in shape
// or in type.
template <typename Value>
void UnifyData(const Operator& op, std::vector<Value>& in, std::vector<Value>& out) {
  // The second round gives the earlier arrays what the first round learned from the later arrays.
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

// Refuses any type but float16, float32 and float64. A type that is not known yet is accepted.
void RequireFloat(const char* name, int type);

bool IsKnown(const Sizes& sizes);

// Returns the number of cells. Refuses 2^31 cells or more, which the kernels' indices cannot hold.
uint32_t CountCells(const Sizes& sizes);

}  // namespace dropblock::ops
