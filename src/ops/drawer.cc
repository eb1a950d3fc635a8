#include "ops/drawer.h"

#include "ops/calls.h"

namespace dropblock::ops {
namespace {

// The number of the node's record (see records.h), and that record's revision when the node was
// made. These attributes exist only in memory, and the package does not write them to files.
const Argument kRecord{"__record__", "int"};
const Argument kRevision{"__revision__", "int", "0"};

std::optional<MaskParams> WithRate(MaskParams params, double rate) {
  params.rate = rate;
  params.rate_array = params.share_array = {};
  return rate > 0 ? std::optional(params) : std::nullopt;
}

}  // namespace

MaskDrawer::MaskDrawer(const AttributeReader& reader, uint32_t data)
    : data_(data),
      options_(reader),
      normalize_(Normalize(*reader.Choice(kNormalize))),
      always_(IsAlways(reader, kDropblockMode)),
      use_rate_(reader.Flag(kUseRate)),
      use_share_(reader.Flag(kUseShare)),
      use_counter_(reader.Flag(kUseCounter)),
      first_call_(reader.Unsigned(kFirstCall)),
      revision_(*reader.Unsigned(kRevision)) {
  // A layer's node may keep its rate and counter inputs although `p` and `first_call` have replaced
  // them, because saved files and subgraphs rely on those inputs.
  const bool is_layer = reader.Unsigned(kLayer).has_value();
  if (use_rate_ && options_.rate.IsGiven() && !is_layer) {
    Refuse("use_rate=True takes the rate from an input, but got " + options_.rate.Describe() +
           " as well");
  }
  if (options_.rate.Count() && normalize_ == Normalize::kExpected) {
    Refuse("normalize='expected' needs p or keep_prob, but got " + options_.rate.Describe());
  }
  if (use_share_ && !use_rate_) Refuse("use_share=True needs use_rate=True");
  if (use_counter_ && !options_.seed) Refuse("use_counter=True needs a seed");
  if (first_call_ && (!options_.seed || (use_counter_ && !is_layer))) {
    Refuse("first_call=" + std::to_string(*first_call_) +
           " needs a seed, and cannot be combined with use_counter=True");
  }

  if (const auto number = reader.Unsigned(kRecord)) record_ = Record::Find(*number);
  if (first_call_ && !record_) record_ = OwnRecord();
}

bool MaskDrawer::NeedsGenerators() const {
  return !options_.seed && (record_ || use_rate_ || options_.rate.Value() > 0);
}

bool MaskDrawer::NeedsScratch() const { return record_ || options_.MayNeedScratch(); }

void MaskDrawer::CheckShape(const Sizes& data) const {
  record_ ? options_.WithBlock(record_->Newest().block).CheckShape(data)
          : options_.CheckShape(data);
}

std::optional<MaskParams> MaskDrawer::NextMask(const Call& call, RecordView* view) const {
  auto params = view ? ParamsFromRecord(call, *view) : ParamsFromAttributes(call);
  if (!params) return params;
  if (!options_.seed) call.add_randomness(&*params);
  if (const size_t bytes = params->ScratchBytes()) {
    params->scratch = static_cast<uint32_t*>(call.scratch(bytes));
  }
  return params;
}

std::optional<MaskParams> MaskDrawer::ParamsFromAttributes(const Call& call) const {
  if (!always_ && !call.training) return {};
  MaskParams params = ParamsOf(options_, always_, call);
  if (params.rate_array.data && call.on_gpu) return params;
  return WithRate(params, params.rate_array.data ? FetchRate(params, call) : params.rate);
}

std::optional<MaskParams> MaskDrawer::ParamsFromRecord(const Call& call, RecordView& view) const {
  const RecordView::Values values =
      call.attributes_are_current ? RecordView::Values{OwnSettings(), {}} : view.Read();
  const Sizes& data = call.inputs[data_].sizes;
  record_->SeeShape(data);
  if (!values.always && !call.training) return {};
  const MaskOptions options = options_.WithBlock(values.block);
  // The block size may have been assigned after MXNet inferred the graph's shapes.
  options.CheckShape(data);
  std::optional params = ParamsOf(options, values.always, call);

  // A rate input supplies the rate until the layer's p is next assigned. On a GPU the kernel can
  // read that input itself, unless a seeded sequence or a schedule needs the value here on the
  // host.
  const bool from_input = params->rate_array.data && values.revision == revision_;
  if (!from_input || !call.on_gpu || first_call_ || values.share) {
    const double p = from_input             ? FetchRate(*params, call)
                     : options.rate.Count() ? params->rate
                                            : values.p;
    params = WithRate(*params, values.share ? ShareOfRate(p, *values.share) : p);
    if (!params) return {};
  }
  if (call.gpu_noise) {
    if (first_call_) params->noise.position = GpuNoise::kMasksCounted;
    view.LetGpuTakePlace(DeviceOf(call), &params->noise);
    return params;
  }
  const auto [number, replica] = view.TakePlace();
  if (first_call_) params->seed = SequenceKey(params->seed, number, replica, params->rank);
  return params;
}

MaskParams MaskDrawer::ParamsOf(const MaskOptions& options, bool always, const Call& call) const {
  const auto input = [&](uint32_t after_data) -> ScalarArray {
    const Array& array = call.inputs[data_ + after_data];
    return {array.data, DType(array.type)};
  };
  MaskParams params = MaskParamsOf(options, always, call.inputs[data_].sizes, call);
  params.normalize = normalize_;
  if (use_rate_ && !options.rate.IsGiven()) params.rate_array = input(1);
  if (use_share_ && !options.rate.IsGiven()) params.share_array = input(2);
  if (use_counter_ && !first_call_) params.counter = input(1 + use_rate_ + use_share_);
  return params;
}

Settings MaskDrawer::OwnSettings() const {
  return {options_.rate.Value(), revision_, always_, options_.block};
}

// Returns a record for this node alone. A seeded sequence needs a record to count its calls, even
// if the Python package has not given the node a record.
std::shared_ptr<Record> MaskDrawer::OwnRecord() const {
  const auto record = std::make_shared<Record>();
  record->Assign(OwnSettings(), nullptr);
  record->SetProgress({*first_call_, {}, {}, {}, true});
  return record;
}

}  // namespace dropblock::ops
