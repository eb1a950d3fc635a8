// The backward operator of GPUDropblock and of DropblockDoMask. It applies the forward call's mask
// and scales to the gradient.
#include "ops/backward.h"

#include "ops/calls.h"
#include "ops/inference.h"
#include "ops/operators.h"

namespace dropblock::ops {

bool BackwardOperator::InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const {
  UnifyData(*this, in, out);
  if (in[0] && in[0]->empty()) Refuse("gradient must not be a scalar");
  return in[0] && IsKnown(*in[0]);
}

bool BackwardOperator::InferTypes(std::vector<int>& in, std::vector<int>& out) const {
  UnifyData(*this, in, out);
  RequireFloat("gradient", in[0]);
  Unify("state", in[1], kStateType);
  return in[0] != kUnknownType;
}

namespace {

class Backward : public BackwardOperator {
 public:
  Backward(const Schema& of, AttributeReader& reader)
      : BackwardOperator(of, reader), per_sample_(reader.Flag(kPerSample)) {}

  void Run(const Call& call) const override {
    if (call.requests[0] == Request::kNothing) return;
    const auto state = StateOf(call.inputs[1], call.inputs[0], per_sample_);
    if (!state) return;
    DeviceOf(call).apply(*state, ApplyParamsOf(call, 0, 0, StateSource::kStored), call.stream);
  }

 private:
  const bool per_sample_;
};

Schema MakeSchema() {
  Schema schema;
  schema.name = "_backward_GPUDropblock";
  schema.inputs = {{"gradient", Role::kData}, {"state", Role::kState}};
  schema.outputs = {{"output", Role::kData}};
  schema.arguments = {&kPerSample};
  schema.create = Create<Backward>;
  schema.in_place = {{"gradient", "output"}};
  schema.is_backward = true;
  return schema;
}

}  // namespace

const Schema& BackwardSchema() {
  static const Schema& schema = *new Schema(MakeSchema());
  return schema;
}

}  // namespace dropblock::ops
