// The common part of the operators that fill a MaskState and apply it to their data.
#pragma once

#include "ops/operator.h"

namespace dropblock::ops {

// Infers shapes and types from the ports' roles: all kData ports are alike.
class PointwiseOperator : public Operator {
 public:
  using Operator::Operator;

  bool InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const override;
  bool InferTypes(std::vector<int>& in, std::vector<int>& out) const override;

 private:
  virtual void CheckShape(const Sizes& data) const = 0;
  virtual Shape StateShapeFor(const Sizes& data) const = 0;
};

// One with a single input of data.
class MaskingOperator : public PointwiseOperator {
 public:
  MaskingOperator(const Schema& schema, AttributeReader& reader);

  Attributes BackwardAttributes() const override;
  void Run(const Call& call) const override;

 protected:
  // Returns false, and leaves the state alone, if the call drops nothing.
  virtual bool FillState(const Call& call, const MaskState& state) const = 0;

  const Normalize normalize_;

 private:
  Shape StateShapeFor(const Sizes& data) const override;
  bool PerSample() const { return normalize_ == Normalize::kSample; }
};

}  // namespace dropblock::ops
