// The common part of the backward operators.
#pragma once

#include "ops/arguments.h"
#include "ops/operator.h"

namespace dropblock::ops {

// Takes a gradient and then a state. It reads no mode and no rate: the state alone says what
// forward did.
class BackwardOperator : public Operator {
 public:
  using Operator::Operator;

  bool InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const override;
  bool InferTypes(std::vector<int>& in, std::vector<int>& out) const override;
};

}  // namespace dropblock::ops
