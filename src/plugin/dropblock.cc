// GPUDropblock, and the backward operator that it shares with DropblockDoMask.
#include <algorithm>

#include "plugin/calls.h"
#include "plugin/definitions.h"
#include "plugin/inference.h"
#include "plugin/records.h"

namespace dropblock::plugin {
namespace {

// An input after the data, which a flag asks for.
struct OptionalInput {
  const char *flag, *name;
  int64_t size;
  Numbers Draw::* field;
};
constexpr OptionalInput kRate{"use_rate", "rate", 1, &Draw::rate_array};
constexpr OptionalInput kShare{"use_share", "share", 1, &Draw::share_array};
constexpr OptionalInput kCounter{"use_counter", "counter", Counter::kBytes, &Draw::counter};

class Forward : public Operator {
 public:
  explicit Forward(AttributeReader& reader)
      : options_(reader),
        always_(ReadAlways(reader, false)),
        normalize_(ReadNormalize(reader)),
        output_mask_(reader.Flag("output_mask").value_or(false)),
        output_state_(reader.Flag("output_state").value_or(false)),
        auxiliary_(reader.Flag("auxiliary_rate").value_or(true)),
        first_call_(reader.Unsigned("first_call")),
        revision_(reader.Unsigned("__revision__").value_or(0)) {
    for (const OptionalInput* input : {&kRate, &kShare, &kCounter}) {
      if (reader.Flag(input->flag).value_or(false)) optional_inputs_.push_back(input);
    }
    reader.RefuseTheRest();
    // A layer's node keeps a rate input that it no longer reads, as checkpoints hold that too.
    const bool is_layer = reader.Unsigned("__layer__").has_value();
    if (Uses(kRate) && options_.amount.IsGiven() && !is_layer) {
      Refuse("use_rate=True takes the rate from an input, but got " + options_.amount.Describe() +
             " as well");
    }
    if (Uses(kShare) && !Uses(kRate)) Refuse("use_share=True needs use_rate=True");
    if (Uses(kCounter) && !options_.seed) Refuse("use_counter=True needs a seed");
    if (first_call_ && (!options_.seed || Uses(kCounter))) {
      Refuse("first_call=" + std::to_string(*first_call_) + " needs a seed, and no use_counter");
    }
    if (!is_layer) options_.amount.WarnIfHigh();

    if (const auto number = reader.Unsigned("__record__")) record_ = Record::Find(*number);
    if (first_call_ && !record_) record_ = OwnRecord();
  }

  std::vector<std::string> Inputs() const override {
    static const std::vector<std::string> plain{"data"};
    std::vector<std::string> names = plain;
    for (const OptionalInput* input : optional_inputs_) names.push_back(input->name);
    return names;
  }

  std::vector<std::string> Outputs() const override {
    static const std::vector<std::string> plain{"output", "state"};
    static const std::vector<std::string> with_mask{"output", "mask", "state"};
    return output_mask_ ? with_mask : plain;
  }

  bool HasAuxiliaryInputs() const override { return auxiliary_; }
  uint32_t HiddenOutputs() const override { return !output_state_; }
  bool NeedsGenerators() const override { return MayDrop() && !options_.seed; }
  bool NeedsScratch() const override { return record_ || options_.MayNeedScratch(); }
  Record* Follows() const override { return record_.get(); }

  bool InferShapes(std::vector<Shape>& inputs, std::vector<Shape>& outputs) const override {
    for (size_t i = 0; i < optional_inputs_.size(); ++i) {
      Unify(optional_inputs_[i]->name, inputs[i + 1], Sizes{optional_inputs_[i]->size});
    }
    Shape& data = inputs[0];
    if (data) CheckRank(*data);
    for (size_t i = 0; i + 1 < outputs.size(); ++i) data = Unify("out", outputs[i], data);
    std::fill(outputs.begin(), outputs.end() - 1, data);
    if (!data) return false;
    CheckRank(*data);
    if (!IsKnown(*data)) return false;
    Unify("state", outputs.back(), StateShape(*data, PerSample()));
    return true;
  }

  bool InferTypes(std::vector<int>& inputs, std::vector<int>& outputs) const override {
    for (size_t i = 0; i < optional_inputs_.size(); ++i) {
      if (inputs[i + 1] == kUnknownType) inputs[i + 1] = int(DType::kFloat32);
      RequireFloat(optional_inputs_[i]->name, inputs[i + 1]);
    }
    return InferPassTypes(inputs[0], outputs);
  }

  void Run(const Call& call) const override {
    const Device& device = DeviceOf(call);
    const auto state = StateOf(call.outputs.back(), call.inputs[0], PerSample());
    if (!state) return;
    // An output that nothing reads still has memory, so it is written all the same.
    const Pass pass = PassOf(call);
    if (const auto draw = call.view ? DrawByRecord(call) : DrawByAttributes(call)) {
      device.drop(*draw, *state, pass, call.stream);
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
  bool Uses(const OptionalInput& input) const {
    return std::count(optional_inputs_.begin(), optional_inputs_.end(), &input);
  }
  bool MayDrop() const { return record_ || Uses(kRate) || options_.amount.Rate() > 0; }
  bool PerSample() const { return normalize_ == Normalize::kSample; }

  void CheckRank(const Sizes& data) const {
    record_ ? options_.WithBlock(record_->Newest().block).CheckRank(data)
            : options_.CheckRank(data);
  }

  // A seeded sequence needs its count, also where the Python package has given the node no record.
  std::shared_ptr<Record> OwnRecord() const {
    const auto record = std::make_shared<Record>();
    record->Assign({options_.amount.Rate(), revision_, always_, options_.block}, nullptr);
    record->SetProgress({*first_call_, {}, {}, {}, true});
    return record;
  }

  // These two return nothing for a call that drops nothing.
  std::optional<Draw> DrawByAttributes(const Call& call) const {
    if (!MayDrop() || !(always_ || call.training)) return {};
    return CompleteDraw(options_, call);
  }

  std::optional<Draw> DrawByRecord(const Call& call) const {
    const RecordView::Values values = call.view->Read();
    record_->SeeShape(call.inputs[0].sizes);
    if (!values.always && !call.training) return {};
    const MaskOptions options = options_.WithBlock(values.block);
    options.CheckRank(call.inputs[0].sizes);  // the block may be newer than the graph's shapes
    Draw draw = CompleteDraw(options, call);

    // A rate input counts until p is next assigned. It can stay on a GPU if no sequence or
    // schedule needs it here.
    const bool from_input = draw.rate_array.data && values.revision == revision_;
    if (!from_input || !call.on_gpu || first_call_ || values.share) {
      draw.rate = from_input ? FetchRate(draw, call) : values.p;
      draw.rate_array = draw.share_array = {};
      if (values.share) draw.rate = ShareOfRate(draw.rate, *values.share);
      if (draw.rate == 0) return {};
    }
    const RecordView::Place place = call.view->TakePlace();
    if (first_call_) draw.seed = SequenceKey(draw.seed, place.call, place.replica, draw.rank);
    return draw;
  }

  Draw CompleteDraw(const MaskOptions& options, const Call& call) const {
    Draw draw = DrawOf(options, call.inputs[0].sizes, call);
    draw.normalize = normalize_;
    for (size_t i = 0; i < optional_inputs_.size(); ++i) {
      draw.*optional_inputs_[i]->field = {call.inputs[i + 1].data, DType(call.inputs[i + 1].type)};
    }
    if (options.amount.IsGiven()) draw.rate_array = draw.share_array = {};
    if (const size_t bytes = draw.ScratchBytes()) {
      draw.scratch = static_cast<uint32_t*>(call.scratch(bytes));
    }
    return draw;
  }

  const MaskOptions options_;
  const bool always_;
  const Normalize normalize_;
  const bool output_mask_, output_state_, auxiliary_;
  const std::optional<uint64_t> first_call_;  // makes the seed that of a sequence, from this call
  const uint64_t revision_;                   // the record's, when the node was made
  std::vector<const OptionalInput*> optional_inputs_;
  std::shared_ptr<Record> record_;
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
      Gradient::kFromState,
      true};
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
