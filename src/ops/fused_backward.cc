// The backward operator of the fused operator. It applies each term's mask and scales to the
// gradient.
#include "ops/backward.h"
#include "ops/fused_state.h"
#include "ops/operators.h"

namespace dropblock::ops {
namespace {

class FusedBackward : public BackwardOperator {
 public:
  FusedBackward(const Schema& of, AttributeReader& reader)
      : BackwardOperator(of, reader), has_addend_(reader.Flag(kHasAddend)), state_(reader) {
    for (int term = 0; term < state_.terms; ++term) {
      state_.per_sample[term] = reader.Flag(kTermPerSample[term]);
    }
  }

  void Run(const Call& call) const override {
    const Array& gradient = call.inputs[0];
    if (CountCells(gradient.sizes) == 0) return;
    FusedBackwardParams params{DType(gradient.type),
                               OrderOf(call),
                               state_.activation,
                               state_.SignsOf(call.inputs[1], gradient),
                               gradient.data,
                               has_addend_ ? call.inputs.back().data : nullptr,
                               0,
                               {}};
    if (params.activation.is_first && call.requests[state_.first_term] == Request::kNothing) {
      params.activation = {};
    }
    for (int at = 0; at < state_.terms; ++at) {
      const int term = at ^ state_.first_term;
      if (call.requests[term] == Request::kNothing) continue;
      params.terms[params.count++] = {call.outputs[term].data,
                                      state_.Of(term, call.inputs[1], gradient),
                                      call.requests[term] == Request::kAdd};
    }
    if (params.count) DeviceOf(call).fused_backward(params, call.stream);
  }

 private:
  const bool has_addend_;
  FusedState state_;
};

Schema MakeSchema() {
  Schema schema;
  schema.name = "_backward__fused_GPUDropblock";
  schema.inputs = {
      {"gradient", Role::kData},
      {"state", Role::kState},
      {"addend", Role::kData, nullptr, &kHasAddend},
  };
  schema.outputs = {{"lhs", Role::kData}, {"rhs", Role::kData, nullptr, &kHasRhs}};
  schema.arguments = {&kActivation, &kActivates,        &kSlope,           &kHasRhs,
                      &kHasAddend,  &kTermPerSample[0], &kTermPerSample[1]};
  schema.create = Create<FusedBackward>;
  schema.in_place = {
      {"gradient", "lhs"}, {"addend", "lhs"}, {"gradient", "rhs"}, {"addend", "rhs"}};
  schema.is_backward = schema.adds_gradients = true;
  return schema;
}

}  // namespace

const Schema& FusedBackwardSchema() {
  static const Schema& schema = *new Schema(MakeSchema());
  return schema;
}

}  // namespace dropblock::ops
