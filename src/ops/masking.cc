#include "ops/masking.h"

#include "ops/arguments.h"
#include "ops/calls.h"
#include "ops/inference.h"

namespace dropblock::ops {
namespace {

void UnifyPackedMask(Shape& mask, const Sizes& data) {
  const Shape expected = PackedShape(data);
  if (mask != expected)
    Unify(("the mask for data of shape " + FormatTuple(data)).c_str(), mask, expected);
}

}  // namespace

bool PointwiseOperator::InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const {
  for (uint32_t i : IndicesOf(inputs, Role::kSetting)) {
    Unify(inputs[i]->name, in[i], Sizes{inputs[i]->size});
  }
  const Shape& data = in[0];
  if (data) CheckShape(*data);
  UnifyData(*this, in, out);
  if (!data) return false;
  CheckShape(*data);
  if (!IsKnown(*data)) return false;
  for (uint32_t i : IndicesOf(inputs, Role::kMask)) UnifyPackedMask(in[i], *data);
  Unify("state", out.back(), StateShapeFor(*data));
  return true;
}

bool PointwiseOperator::InferTypes(std::vector<int>& in, std::vector<int>& out) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = *inputs[i];
    if (port.role == Role::kSetting && in[i] == kUnknownType) in[i] = int(DType::kFloat32);
    port.role == Role::kMask ? void(Unify(port.name, in[i], kUint8))
                             : RequireFloat(port.name, in[i]);
  }
  UnifyData(*this, in, out);
  RequireFloat("out", in[0]);
  Unify("state", out.back(), kStateType);
  return in[0] != kUnknownType;
}

MaskingOperator::MaskingOperator(const Schema& of, AttributeReader& reader)
    : PointwiseOperator(of, reader), normalize_(Normalize(*reader.Choice(kNormalize))) {}

Shape MaskingOperator::StateShapeFor(const Sizes& data) const {
  return StateShape(data, PerSample());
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
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i]->role != Role::kMask || call.requests[i] == Request::kNothing) continue;
    device.unpack(*state, params.dtype, call.outputs[i].data, call.stream);
  }
}

}  // namespace dropblock::ops
