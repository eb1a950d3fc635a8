// GPUDropblock: draws a mask and applies it.
#include "ops/arguments.h"
#include "ops/calls.h"
#include "ops/masking.h"
#include "ops/operators.h"
#include "ops/records.h"

namespace dropblock::ops {
namespace {

const Argument kMode =
    ModeArgument("training", "Whether to drop only in training mode, or always.");
const Argument kOutputMask{
    "output_mask", "boolean", "False",
    "Also return the mask: 1 for kept and 0 for dropped, in data's shape and dtype."};
const Argument kUseRate{
    "use_rate", "boolean", "False",
    "For symbols: read p from an auxiliary state of shape (1,), given as rate=symbol."};

// What layers write into their nodes. See "In symbol files" in docs/mask-format.md.
const Argument kUseShare{"use_share", "boolean", "False"};
const Argument kUseCounter{"use_counter", "boolean", "False"};
const Argument kFirstCall{"first_call", "int"};
const Argument kLayer{"__layer__", "int"};
// In memory only: the number of the node's record, and that record's revision when the node was
// made.
const Argument kRecord{"__record__", "int"};
const Argument kRevision{"__revision__", "int", "0"};

class Dropblock : public MaskingOperator {
 public:
  Dropblock(const Schema& of, AttributeReader& reader)
      : MaskingOperator(of, reader),
        options_(reader),
        always_(IsAlways(reader, kMode)),
        use_rate_(reader.Flag(kUseRate)),
        use_share_(reader.Flag(kUseShare)),
        use_counter_(reader.Flag(kUseCounter)),
        first_call_(reader.Unsigned(kFirstCall)),
        revision_(*reader.Unsigned(kRevision)) {
    // A layer's node may keep inputs that `p` and `first_call` have replaced, since files and
    // subgraphs count on them.
    const bool is_layer = reader.Unsigned(kLayer).has_value();
    if (use_rate_ && options_.rate.IsGiven() && !is_layer) {
      Refuse("use_rate=True takes the rate from an input, but got " + options_.rate.Describe() +
             " as well");
    }
    if (use_share_ && !use_rate_) Refuse("use_share=True needs use_rate=True");
    if (use_counter_ && !options_.seed) Refuse("use_counter=True needs a seed");
    if (first_call_ && (!options_.seed || (use_counter_ && !is_layer))) {
      Refuse("first_call=" + std::to_string(*first_call_) + " needs a seed, and no use_counter");
    }
    if (!is_layer) options_.rate.WarnIfHigh();

    if (const auto number = reader.Unsigned(kRecord)) record_ = Record::Find(*number);
    if (first_call_ && !record_) record_ = OwnRecord();
  }

  bool NeedsGenerators() const override {
    return !options_.seed && (record_ || use_rate_ || options_.rate.Value() > 0);
  }
  bool NeedsScratch() const override { return record_ || options_.MayNeedScratch(); }
  Record* Follows() const override { return record_.get(); }

 private:
  void CheckRank(const Sizes& data) const override {
    record_ ? options_.WithBlock(record_->Newest().block).CheckRank(data)
            : options_.CheckRank(data);
  }

  bool FillState(const Call& call, const MaskState& state) const override {
    auto params = call.view ? ParamsFromRecord(call) : ParamsFromAttributes(call);
    if (!params) return false;
    if (!options_.seed) call.add_randomness(&*params);
    if (const size_t bytes = params->ScratchBytes()) {
      params->scratch = static_cast<uint32_t*>(call.scratch(bytes));
    }
    DeviceOf(call).draw(*params, state, call.stream);
    return true;
  }

  // These two return nothing for a call that drops nothing.
  std::optional<MaskParams> ParamsFromAttributes(const Call& call) const {
    if (!always_ && !call.training) return {};
    MaskParams params = ParamsOf(options_, call);
    if (params.rate_array.data && call.on_gpu) return params;
    return WithRate(params, params.rate_array.data ? FetchRate(params, call) : params.rate);
  }

  std::optional<MaskParams> ParamsFromRecord(const Call& call) const {
    const RecordView::Values values = call.view->Read();
    record_->SeeShape(call.inputs[0].sizes);
    if (!values.always && !call.training) return {};
    const MaskOptions options = options_.WithBlock(values.block);
    options.CheckRank(call.inputs[0].sizes);  // the block may be newer than the graph's shapes
    std::optional params = ParamsOf(options, call);

    // A rate input counts until p is next assigned. It can stay on a GPU, unless a sequence or a
    // schedule needs its value here.
    const bool from_input = params->rate_array.data && values.revision == revision_;
    if (!from_input || !call.on_gpu || first_call_ || values.share) {
      const double p = from_input ? FetchRate(*params, call) : values.p;
      params = WithRate(*params, values.share ? ShareOfRate(p, *values.share) : p);
      if (!params) return {};
    }
    const auto [number, replica] = call.view->TakePlace();
    if (first_call_) params->seed = SequenceKey(params->seed, number, replica, params->rank);
    return params;
  }

  MaskParams ParamsOf(const MaskOptions& options, const Call& call) const {
    const auto input = [&](const char* name) -> ScalarArray {
      const Array& array = call.inputs[Find(name).index];
      return {array.data, DType(array.type)};
    };
    MaskParams params = MaskParamsOf(options, call.inputs[0].sizes, call);
    params.normalize = normalize_;
    if (use_rate_ && !options.rate.IsGiven()) params.rate_array = input("rate");
    if (use_share_ && !options.rate.IsGiven()) params.share_array = input("share");
    if (use_counter_ && !first_call_) params.counter = input("counter");
    return params;
  }

  static std::optional<MaskParams> WithRate(MaskParams params, double rate) {
    params.rate = rate;
    params.rate_array = params.share_array = {};
    return rate > 0 ? std::optional(params) : std::nullopt;
  }

  // A seeded sequence needs its count, also where the Python package has given the node no record.
  std::shared_ptr<Record> OwnRecord() const {
    const auto record = std::make_shared<Record>();
    record->Assign({options_.rate.Value(), revision_, always_, options_.block}, nullptr);
    record->SetProgress({*first_call_, {}, {}, {}, true});
    return record;
  }

  const MaskOptions options_;
  const bool always_, use_rate_, use_share_, use_counter_;
  const std::optional<uint64_t>
      first_call_;  // makes the seed that of a sequence, from this call on
  const uint64_t revision_;
  std::shared_ptr<Record> record_;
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

Schema MakeSchema(const char* name) {
  Schema schema;
  schema.name = name;
  schema.description = kDescription;
  schema.inputs = {
      {"data", Role::kData, "float16, float32 or float64, of 3, 4 or 5 dimensions."},
      {"rate", Role::kSetting, nullptr, &kUseRate, 1},
      {"share", Role::kSetting, nullptr, &kUseShare, 1},
      {"counter", Role::kSetting, nullptr, &kUseCounter, SequenceCounter::kBytes},
  };
  schema.outputs = {
      {"output", Role::kData},
      {"mask", Role::kMask, nullptr, &kOutputMask},
      {"state", Role::kState},
  };
  schema.arguments = {&kP,           &kBlockSize,    &kMode,      &kAxes,       &kKeepProb,
                      &kLayout,      &kNormalize,    &kCalibrate, &kSeed,       &kSampleOffset,
                      &kOutputMask,  &kUseRate,      &kUseShare,  &kUseCounter, &kFirstCall,
                      &kOutputState, &kAuxiliaryRate};
  schema.create = Create<Dropblock>;
  schema.in_place = {{"data", "output"}};
  schema.backward = BackwardSchema;
  schema.saved = {"state"};
  schema.draws = schema.can_be_layer = true;
  schema.passes_through = "data";
  return schema;
}

}  // namespace

const Schema& DropblockSchema() {
  static const Schema& schema = *new Schema(MakeSchema("GPUDropblock"));
  return schema;
}

// Not an alias, since a loaded symbol must remember its name: the earlier operators' `p` differed.
const Schema& SecondNameSchema() {
  static const Schema& schema = *new Schema(MakeSchema("Dropblock"));
  return schema;
}

}  // namespace dropblock::ops
