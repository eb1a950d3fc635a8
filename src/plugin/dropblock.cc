// GPUDropblock, and the backward operator that it shares with DropblockDoMask.
#include <algorithm>

#include "plugin/calls.h"
#include "plugin/definitions.h"
#include "plugin/inference.h"

namespace dropblock::plugin {
namespace {

// An optional input after the data, which a flag asks for.
struct Setting {
  const char *flag, *name;
  int64_t size;
  Numbers Draw::* field;
};
constexpr Setting kRate{"use_rate", "rate", 1, &Draw::rate_array};
constexpr Setting kShare{"use_share", "share", 1, &Draw::share_array};
constexpr Setting kCounter{"use_counter", "counter", Counter::kBytes, &Draw::counter};

class Forward : public Operator {
 public:
  explicit Forward(AttributeReader& reader)
      : options_(reader),
        always_(ReadAlways(reader, false)),
        normalize_(ReadNormalize(reader)),
        output_mask_(reader.Flag("output_mask").value_or(false)),
        output_state_(reader.Flag("output_state").value_or(false)),
        auxiliary_(reader.Flag("auxiliary_rate").value_or(true)) {
    for (const Setting* setting : {&kRate, &kShare, &kCounter}) {
      if (reader.Flag(setting->flag).value_or(false)) settings_.push_back(setting);
    }
    reader.RefuseTheRest();
    if (Uses(kRate) && options_.amount.IsGiven()) {
      Refuse("use_rate=True takes the rate from an input, but got " + options_.amount.Describe() +
             " as well");
    }
    if (Uses(kShare) && !Uses(kRate)) Refuse("use_share=True needs use_rate=True");
    if (Uses(kCounter) && !options_.seed) Refuse("use_counter=True needs a seed");
    options_.amount.WarnIfHigh();
  }

  std::vector<std::string> Inputs() const override {
    static const std::vector<std::string> plain{"data"};
    std::vector<std::string> names = plain;
    for (const Setting* setting : settings_) names.push_back(setting->name);
    return names;
  }

  std::vector<std::string> Outputs() const override {
    static const std::vector<std::string> plain{"output", "state"};
    static const std::vector<std::string> with_mask{"output", "mask", "state"};
    return output_mask_ ? with_mask : plain;
  }

  bool HasAuxiliaryInputs() const override { return auxiliary_; }
  uint32_t HiddenOutputs() const override { return !output_state_; }
  // With a seed they go unused, but they still keep calls in order where MXNet does not know that
  // a counter is written. They also keep it from capturing the call in a CUDA graph, which it could
  // replay on another stream than the one whose workspace the call holds.
  bool NeedsGenerators() const override { return MayDrop(); }
  bool NeedsScratch() const override { return options_.MayNeedScratch(); }

  bool InferShapes(std::vector<Shape>& inputs, std::vector<Shape>& outputs) const override {
    for (size_t i = 0; i < settings_.size(); ++i) {
      Unify(settings_[i]->name, inputs[i + 1], Sizes{settings_[i]->size});
    }
    Shape& data = inputs[0];
    if (data) options_.CheckRank(*data);
    for (size_t i = 0; i + 1 < outputs.size(); ++i) data = Unify("out", outputs[i], data);
    std::fill(outputs.begin(), outputs.end() - 1, data);
    if (!data) return false;
    options_.CheckRank(*data);
    if (!IsKnown(*data)) return false;
    Unify("state", outputs.back(), StateShape(*data, PerSample()));
    return true;
  }

  bool InferTypes(std::vector<int>& inputs, std::vector<int>& outputs) const override {
    for (size_t i = 0; i < settings_.size(); ++i) {
      if (inputs[i + 1] == kUnknownType) inputs[i + 1] = int(DType::kFloat32);
      RequireFloat(settings_[i]->name, inputs[i + 1]);
    }
    return InferPassTypes(inputs[0], outputs);
  }

  void Run(const Call& call) const override {
    const Device& device = DeviceOf(call);
    const auto state = StateOf(call.outputs.back(), call.inputs[0], PerSample());
    if (!state) return;
    // An output that nothing reads still has memory, so it is written all the same.
    const Pass pass = PassOf(call);
    if (MayDrop() && (always_ || call.training)) {
      device.drop(CompleteDraw(call), *state, pass, call.stream);
    } else {
      device.keep(*state, pass, call.stream);
    }
    if (output_mask_ && call.requests[1] != Request::kNothing) {
      device.unpack(*state, pass.dtype, call.outputs[1].data, call.stream);
    }
  }

  Attributes BackwardAttributes() const override {
    return {{"per_sample", PerSample() ? "True" : "False"}};
  }

 private:
  bool Uses(const Setting& setting) const {
    return std::count(settings_.begin(), settings_.end(), &setting);
  }
  bool MayDrop() const { return Uses(kRate) || options_.amount.Rate() > 0; }
  bool PerSample() const { return normalize_ == Normalize::kSample; }

  Draw CompleteDraw(const Call& call) const {
    Draw draw = DrawOf(options_, call.inputs[0].sizes, call);
    draw.normalize = normalize_;
    for (size_t i = 0; i < settings_.size(); ++i) {
      draw.*settings_[i]->field = {call.inputs[i + 1].data, DType(call.inputs[i + 1].type)};
    }
    if (const size_t bytes = draw.ScratchBytes()) {
      draw.scratch = static_cast<uint32_t*>(call.scratch(bytes));
    }
    return draw;
  }

  const MaskOptions options_;
  const bool always_;
  const Normalize normalize_;
  const bool output_mask_, output_state_, auxiliary_;
  std::vector<const Setting*> settings_;
};

// Reads no mode and no rate: the state alone says what forward did.
class Backward : public Operator {
 public:
  explicit Backward(AttributeReader& reader)
      : per_sample_(reader.Flag("per_sample").value_or(false)) {}

  std::vector<std::string> Inputs() const override { return {"gradient", "state"}; }
  std::vector<std::string> Outputs() const override { return {"output"}; }

  bool InferShapes(std::vector<Shape>& inputs, std::vector<Shape>& outputs) const override {
    inputs[0] = Unify("out", outputs[0], inputs[0]);
    if (inputs[0] && inputs[0]->empty()) Refuse("gradient must not be a scalar");
    return inputs[0] && IsKnown(*inputs[0]);
  }

  bool InferTypes(std::vector<int>& inputs, std::vector<int>& outputs) const override {
    inputs[0] = Unify("out", outputs[0], inputs[0]);
    RequireFloat("gradient", inputs[0]);
    Unify("state", inputs[1], kUint8);
    return inputs[0] != kUnknownType;
  }

  void Run(const Call& call) const override {
    if (call.requests[0] == Request::kNothing) return;
    const auto state = StateOf(call.inputs[1], call.inputs[0], per_sample_);
    if (state) DeviceOf(call).replay(*state, PassOf(call), call.stream);
  }

 private:
  const bool per_sample_;
};

constexpr char kDescription[] =
    R"(Applies DropBlock: zeroes random contiguous regions of each plane.

A plane is one channel of one sample. Each position at which a whole block fits starts a block
independently, with a chance that makes `p` the expected fraction of cells dropped. The union of
the blocks is set to zero, and the rest is scaled up. Runs on the CPU and on the GPU.

Example::

  x = mx.nd.ones((8, 64, 14, 14))
  with mx.autograd.record():
      y = mx.nd.GPUDropblock(x, p=0.1, block_size=7)
)";

}  // namespace

const Definition& DropblockDefinition() {
  static const Definition definition{
      "GPUDropblock",
      kDescription,
      {
          {"data", "NDArray-or-Symbol", "float16, float32 or float64, of 3, 4 or 5 dimensions."},
          help::kP,
          help::kBlockSize,
          {"mode", "{'training', 'always'}, optional, default='training'",
           "Whether to drop only in training mode, or always."},
          help::kAxes,
          help::kKeepProb,
          help::kLayout,
          help::kNormalize,
          help::kCalibrate,
          help::kSeed,
          help::kSampleOffset,
          {"output_mask", "boolean, optional, default=False",
           "Also return the mask: 1 for kept and 0 for dropped, in data's shape and dtype."},
          {"use_rate", "boolean, optional, default=False",
           "For symbols: read p from an auxiliary state of shape (1,), given as rate=symbol."},
      },
      Parse<Forward>,
      Gradient::kFromState};
  return definition;
}

// Not an alias, since a loaded symbol must remember its name: the earlier operators' `p` differed.
const Definition& SecondNameDefinition() {
  static const Definition definition = [] {
    Definition copy = DropblockDefinition();
    copy.name = "Dropblock";
    return copy;
  }();
  return definition;
}

const Definition& BackwardDefinition() {
  static const Definition definition{
      "_backward_GPUDropblock", "", {}, Parse<Backward>, Gradient::kNone};
  return definition;
}

}  // namespace dropblock::plugin
