// The fused operator computes dropblock(lhs) + dropblock(rhs) in one pass, with an optional
// activation on one input or on the sum. Either of the two DropBlocks may be missing. `rhs` may be
// missing too, if there is an activation.
//
// The operator is private: mxnet_dropblock/_passes/fusing.py puts it into a graph that is about to
// run. Each DropBlock takes GPUDropblock's attributes, with the prefix "lhs." or "rhs.".
#include <algorithm>

#include "ops/drawer.h"
#include "ops/fused_state.h"
#include "ops/masking.h"
#include "ops/operators.h"

namespace dropblock::ops {
namespace {

const struct TermNames {
  const char *data, *prefix;
  Argument use_rate, use_share;
} kTerms[kMostTerms] = {
    {"lhs", "lhs.", {"lhs.use_rate", "boolean", "False"}, {"lhs.use_share", "boolean", "False"}},
    {"rhs", "rhs.", {"rhs.use_rate", "boolean", "False"}, {"rhs.use_share", "boolean", "False"}},
};

// These say whether the ReLU that this node replaces would turn NaN into 0, on a GPU and under
// oneDNN. On a CPU, only oneDNN's ReLU does that.
const Argument kGpuZeroesNan{"gpu_zeroes_nan", "boolean", "False"};
const Argument kOneDnnZeroesNan{"onednn_zeroes_nan", "boolean", "False"};

class Fused : public PointwiseOperator {
 public:
  Fused(const Schema& of, AttributeReader& reader)
      : PointwiseOperator(of, reader),
        gpu_zeroes_nan_(reader.Flag(kGpuZeroesNan)),
        onednn_zeroes_nan_(reader.Flag(kOneDnnZeroesNan)),
        slope_(reader.TextOf(kSlope)),
        state_(reader) {
    if (state_.terms == 1 && state_.activation.kind == Activation::kNone) {
      Refuse("a node needs an activation or has_rhs=True");
    }
    for (int term = 0; term < state_.terms; ++term) {
      data_[term] = Find(kTerms[term].data)->index;
      const Attributes attributes = reader.Under(kTerms[term].prefix);
      if (attributes.empty()) continue;
      const AttributeReader layer(attributes);
      if (layer.Flag(kUseCounter)) Refuse("a node cannot have use_counter=True");
      drawers_[term].emplace(layer, data_[term]);
      state_.per_sample[term] = Normalize(*layer.Choice(kNormalize)) == Normalize::kSample;
    }
  }

  bool NeedsGenerators() const override { return Any(&MaskDrawer::NeedsGenerators); }
  bool NeedsScratch() const override { return Any(&MaskDrawer::NeedsScratch); }

  std::vector<Record*> Follows() const override {
    std::vector<Record*> records;
    for (const auto& drawer : drawers_) records.push_back(drawer ? drawer->Follows() : nullptr);
    return records;
  }

  Attributes BackwardAttributes() const override {
    Attributes attributes;
    const Activation& activation = state_.activation;
    attributes.emplace_back(kActivation.name, kActivation.choices[activation.kind]);
    if (activation.is_first)
      attributes.emplace_back(kActivates.name, kTerms[state_.first_term].data);
    if (state_.HasSigns()) attributes.emplace_back(kSlope.name, slope_);
    if (state_.terms > 1) attributes.emplace_back(kHasRhs.name, "True");
    for (int term = 0; term < state_.terms; ++term) {
      if (state_.per_sample[term]) attributes.emplace_back(kTermPerSample[term].name, "True");
    }
    return attributes;
  }

  void Run(const Call& call) const override {
    const Array& lhs = call.inputs[0];
    if (CountCells(lhs.sizes) == 0) return;
    if (call.requests[0] == Request::kAdd) Refuse("cannot add to its output");
    const bool is_onednns = onednn_zeroes_nan_ && DType(lhs.type) == DType::kFloat32;
    FusedForwardParams params{DType(lhs.type),
                              OrderOf(call),
                              state_.activation,
                              state_.SignsOf(call.outputs[1], lhs),
                              call.requests[1] != Request::kNothing,
                              state_.terms,
                              {},
                              call.outputs[0].data};
    params.activation.zeroes_nan = call.on_gpu ? gpu_zeroes_nan_ : is_onednns;
    const Device& device = DeviceOf(call);
    // Each mask is drawn one step late, so that the last DropBlock's mask is left over, and the
    // device can draw it together with the pass.
    std::optional<MaskParams> mask;
    const MaskState* to_fill = nullptr;
    for (int term = 0; term < state_.terms; ++term) {
      auto& [in, state, source] = params.terms[term ^ state_.first_term];
      in = call.inputs[data_[term]].data;
      state = state_.Of(term, call.outputs[1], lhs);
      source = StateSource::kNone;
      if (!drawers_[term]) continue;
      if (mask) device.draw(*mask, *to_fill, call.stream);
      mask = drawers_[term]->NextMask(call, call.views ? call.views[term].get() : nullptr);
      if (mask) source = StateSource::kJustFilled, to_fill = &state;
    }
    mask ? device.draw_then_fused_forward(*mask, *to_fill, params, call.stream)
         : device.fused_forward(params, call.stream);
  }

 private:
  bool Any(bool (MaskDrawer::*holds)() const) const {
    return std::any_of(std::begin(drawers_), std::end(drawers_),
                       [&](const auto& drawer) { return drawer && (*drawer.*holds)(); });
  }

  void CheckShape(const Sizes& data) const override {
    if (data.empty()) Refuse("data must not be a scalar");
    for (const auto& drawer : drawers_) {
      if (drawer) drawer->CheckShape(data);
    }
  }

  Shape StateShapeFor(const Sizes& data) const override { return state_.ShapeFor(data); }

  const bool gpu_zeroes_nan_, onednn_zeroes_nan_;
  const std::string slope_;
  FusedState state_;
  uint32_t data_[kMostTerms];  // the index of each term's data among the node's inputs
  std::optional<MaskDrawer> drawers_[kMostTerms];
};

Schema MakeSchema() {
  const auto& [lhs, rhs] = kTerms;
  Schema schema;
  schema.name = "_fused_GPUDropblock";
  // The inputs are in the order in which the unfused nodes take them, so that fusing does not
  // change the order of the graph's inputs.
  schema.inputs = {
      {lhs.data, Role::kData},
      {"lhs.rate", Role::kSetting, nullptr, &lhs.use_rate, 1},
      {"lhs.share", Role::kSetting, nullptr, &lhs.use_share, 1},
      {rhs.data, Role::kData, nullptr, &kHasRhs},
      {"rhs.rate", Role::kSetting, nullptr, &rhs.use_rate, 1},
      {"rhs.share", Role::kSetting, nullptr, &rhs.use_share, 1},
  };
  schema.outputs = {{"output", Role::kData}, {"state", Role::kState}};
  schema.arguments = {&kActivation,  &kActivates,    &kSlope,        &kLow,
                      &kHigh,        &kHasRhs,       &kGpuZeroesNan, &kOneDnnZeroesNan,
                      &lhs.use_rate, &lhs.use_share, &rhs.use_rate,  &rhs.use_share};
  schema.create = Create<Fused>;
  schema.in_place = {{lhs.data, "output"}, {rhs.data, "output"}};
  schema.backward = FusedBackwardSchema;
  schema.saved = {"state"};
  schema.draws = schema.can_be_layer = true;
  return schema;
}

}  // namespace

const Schema& FusedSchema() {
  static const Schema& schema = *new Schema(MakeSchema());
  return schema;
}

}  // namespace dropblock::ops
