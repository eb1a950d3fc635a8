// The common part of the operators that fill a MaskState and apply it to their data.
#pragma once

#include "ops/operator.h"

namespace dropblock::ops {

// An operator whose kData inputs and outputs all have the same shape and type. It infers shapes and
// types from the roles of its ports (see schema.h).
class PointwiseOperator : public Operator {
 public:
  using Operator::Operator;

  bool InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const override;
  bool InferTypes(std::vector<int>& in, std::vector<int>& out) const override;

 private:
  virtual void CheckShape(const Sizes& data) const = 0;
  virtual Shape StateShapeFor(const Sizes& data) const = 0;
};

// A PointwiseOperator that has a single kData input.
class MaskingOperator : public PointwiseOperator {
 public:
  MaskingOperator(const Schema& schema, AttributeReader& reader);

  Attributes BackwardAttributes() const override;
  void Run(const Call& call) const override;

 protected:
  // Fills the state with the call's mask and scales, and returns true. If the call drops nothing,
  // it returns false and leaves the state alone.
  virtual bool FillState(const Call& call, const MaskState& state) const = 0;

  const Normalize normalize_;

 private:
  Shape StateShapeFor(const Sizes& data) const override;
  bool PerSample() const { return normalize_ == Normalize::kSample; }
};

}  // namespace dropblock::ops
