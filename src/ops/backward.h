// The common part of the backward operators.
#pragma once

#include "ops/arguments.h"
#include "ops/operator.h"

namespace dropblock::ops {

// An operator whose first input is a gradient, and whose second is the forward call's state. It
// reads no mode and no rate, because the state alone says what the forward call did.
class BackwardOperator : public Operator {
 public:
  using Operator::Operator;

  bool InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const override;
  bool InferTypes(std::vector<int>& in, std::vector<int>& out) const override;
};

}  // namespace dropblock::ops
