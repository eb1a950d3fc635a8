#include "ops/masking.h"

#include "ops/arguments.h"
#include "ops/calls.h"
#include "ops/inference.h"

namespace dropblock::ops {
namespace {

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

void UnifyPackedMask(Shape& mask, const Sizes& data) {
  const Shape expected = PackedShape(data);
  if (mask != expected)
    Unify(("the mask for data of shape " + FormatTuple(data)).c_str(), mask, expected);
}

}  // namespace

MaskingOperator::MaskingOperator(const Schema& of, AttributeReader& reader)
    : Operator(of, reader), normalize_(Normalize(*reader.Choice(kNormalize))) {}

bool MaskingOperator::InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const {
  for (uint32_t i : IndicesOf(inputs, Role::kSetting)) {
    Unify(inputs[i]->name, in[i], Sizes{inputs[i]->size});
  }
  const Shape& data = in[0];
  if (data) CheckRank(*data);
  UnifyData(*this, in, out);
  if (!data) return false;
  CheckRank(*data);
  if (!IsKnown(*data)) return false;
  for (uint32_t i : IndicesOf(inputs, Role::kMask)) UnifyPackedMask(in[i], *data);
  Unify("state", out.back(), StateShape(*data, PerSample()));
  return true;
}

bool MaskingOperator::InferTypes(std::vector<int>& in, std::vector<int>& out) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = *inputs[i];
    if (port.role == Role::kSetting && in[i] == kUnknownType) in[i] = int(DType::kFloat32);
    port.role == Role::kMask ? void(Unify(port.name, in[i], kUint8))
                             : RequireFloat(port.name, in[i]);
  }
  UnifyData(*this, in, out);
  RequireFloat("out", in[0]);
  Unify("state", out.back(), kUint8);
  return in[0] != kUnknownType;
}

Attributes MaskingOperator::BackwardAttributes() const {
  return {{kPerSample.name, PerSample() ? "True" : "False"}};
}

void MaskingOperator::Run(const Call& call) const {
  const Device& device = DeviceOf(call);
  const auto state = StateOf(call.outputs.back(), call.inputs[0], PerSample());
  if (!state) return;
  const StateSource source =
      FillState(call, *state) ? StateSource::kJustFilled : StateSource::kNone;
  // An output that nothing reads still has memory, so it is written all the same.
  const ApplyParams params = ApplyParamsOf(call, 0, 0, source);
  device.apply(*state, params, call.stream);
  for (uint32_t i : IndicesOf(outputs, Role::kMask)) {
    if (call.requests[i] == Request::kNothing) continue;
    device.unpack(*state, params.dtype, call.outputs[i].data, call.stream);
  }
}

}  // namespace dropblock::ops
