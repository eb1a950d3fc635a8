// GPUDropblock: draws a mask and applies it.
#include "ops/calls.h"
#include "ops/drawer.h"
#include "ops/masking.h"
#include "ops/operators.h"

namespace dropblock::ops {
namespace {

const Argument kOutputMask{
    "output_mask", "boolean", "False",
    "Also return the mask: 1 for kept and 0 for dropped, in data's shape and dtype."};

class Dropblock : public MaskingOperator {
 public:
  Dropblock(const Schema& of, AttributeReader& reader)
      : MaskingOperator(of, reader), drawer_(reader, 0) {
    if (!reader.IsGiven(kLayer)) drawer_.Rate().WarnIfHigh();
  }

  bool NeedsGenerators() const override { return drawer_.NeedsGenerators(); }
  bool NeedsScratch() const override { return drawer_.NeedsScratch(); }
  std::vector<Record*> Follows() const override { return {drawer_.Follows()}; }

 private:
  void CheckShape(const Sizes& data) const override { drawer_.CheckShape(data); }

  bool FillState(const Call& call, const MaskState& state) const override {
    const auto mask = drawer_.NextMask(call, call.views ? call.views[0].get() : nullptr);
    if (mask) DeviceOf(call).draw(*mask, state, call.stream);
    return mask.has_value();
  }

  const MaskDrawer drawer_;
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
  schema.arguments = {&kP,          &kBlockSize,     &kDropblockMode, &kAxes,
                      &kKeepProb,   &kLayout,        &kNormalize,     &kCalibrate,
                      &kSeed,       &kSampleOffset,  &kOutputMask,    &kUseRate,
                      &kEdges,      &kBlockFraction, &kCount,         &kUseShare,
                      &kUseCounter, &kFirstCall,     &kOutputState,   &kAuxiliaryRate};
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

// `Dropblock` is registered as an operator of its own, and not as an alias, so that a loaded symbol
// remembers which name it used. The earlier in-tree operators had both names, and only their
// GPUDropblock took `p` as the fraction kept (see docs/migrating.md).
const Schema& SecondNameSchema() {
  static const Schema& schema = *new Schema(MakeSchema("Dropblock"));
  return schema;
}

}  // namespace dropblock::ops
