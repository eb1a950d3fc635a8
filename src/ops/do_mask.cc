// DropblockDoMask: applies a packed mask.
#include "ops/arguments.h"
#include "ops/calls.h"
#include "ops/masking.h"
#include "ops/operators.h"

namespace dropblock::ops {
namespace {

const Argument kMode =
    ModeArgument("always", "With 'training', the mask is ignored outside training mode.");
const Argument kMasksP{"p", "float", nullptr,
                       "The rate of the mask, which normalize='expected' needs."};

// This operator copies the mask into its state, so the gradient stays right even if the user
// overwrites the mask before the backward pass.
class DoMask : public MaskingOperator {
 public:
  DoMask(const Schema& of, AttributeReader& reader)
      : MaskingOperator(of, reader), always_(IsAlways(reader, kMode)), rate_(reader) {
    if (normalize_ == Normalize::kExpected && !rate_.IsGiven()) {
      Refuse("normalize='expected' needs the p or keep_prob that the mask was drawn with");
    }
  }

  // The operator uses no generators, but asking for them keeps MXNet from capturing the call in a
  // CUDA graph. The call uses the workspace of its own stream, and MXNet could replay a captured
  // graph on another stream.
  bool NeedsGenerators() const override { return true; }

 private:
  void CheckShape(const Sizes& data) const override {
    if (data.empty()) Refuse("data must not be a scalar");
  }

  bool FillState(const Call& call, const MaskState& state) const override {
    if (!always_ && !call.training) return false;
    UserMask mask{static_cast<const uint8_t*>(call.inputs[1].data), normalize_, rate_.Value(), {}};
    if (!always_) mask.noise.cells = call.gpu_noise;
    DeviceOf(call).load(mask, state, call.stream);
    return true;
  }

  const bool always_;
  const DropRate rate_;
};

constexpr char kDescription[] =
    R"(Applies a packed mask: zeroes the cells that it drops, and scales up the rest.

Example::

  mask = mx.nd.DropblockGenMask(branch, p=0.1, block_size=7)
  y = mx.nd.DropblockDoMask(branch, mask) + mx.nd.DropblockDoMask(shortcut, mask)
)";

Schema MakeSchema() {
  Schema schema;
  schema.name = "DropblockDoMask";
  schema.description = kDescription;
  schema.inputs = {
      {"data", Role::kData, "float16, float32 or float64."},
      {"mask", Role::kMask, "A packed mask for as many cells as data has."},
  };
  schema.outputs = {{"output", Role::kData}, {"state", Role::kState}};
  schema.arguments = {&kNormalize, &kMode, &kMasksP, &kKeepProb};
  schema.create = Create<DoMask>;
  schema.in_place = {{"data", "output"}};
  schema.backward = BackwardSchema;
  schema.saved = {"state"};
  schema.passes_through = "data";
  return schema;
}

}  // namespace

const Schema& DoMaskSchema() {
  static const Schema& schema = *new Schema(MakeSchema());
  return schema;
}

}  // namespace dropblock::ops
