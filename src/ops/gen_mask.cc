// DropblockGenMask: draws a packed mask, and does not apply it.
#include "ops/arguments.h"
#include "ops/calls.h"
#include "ops/inference.h"
#include "ops/operators.h"

namespace dropblock::ops {
namespace {

const Argument kMode =
    ModeArgument("always", "With 'training', the mask keeps every cell outside training mode.");
// A private argument, with which Python's gen_mask gives the shape without making data of that
// shape.
const Argument kShape{"shape", "tuple of int"};

class GenMask : public Operator {
 public:
  GenMask(const Schema& of, AttributeReader& reader)
      : Operator(of, reader),
        options_(reader),
        always_(IsAlways(reader, kMode)),
        shape_(reader.Integers(kShape, "a tuple of sizes", IsKnown)) {}

  bool NeedsGenerators() const override { return true; }
  bool NeedsScratch() const override { return true; }

  bool InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const override {
    const Shape& data = shape_ ? shape_ : in[0];
    if (!data) return false;
    options_.CheckShape(*data);
    if (!IsKnown(*data)) return false;
    // With `shape`, the input must be as large as the result. Otherwise one attribute in a symbol
    // file could ask for any amount of memory.
    if (shape_ && in[0] != PackedShape(*data)) {
      Refuse("shape=" + FormatTuple(*shape_) +
             " is for mxnet_dropblock.gen_mask only; call that function, or leave out shape");
    }
    Unify("out", out[0], PackedShape(*data));
    return true;
  }

  bool InferTypes(std::vector<int>& in, std::vector<int>& out) const override {
    Unify("out", out[0], kUint8);
    return in[0] != kUnknownType;
  }

  void Run(const Call& call) const override {
    const Device& device = DeviceOf(call);
    const Sizes& data = shape_ ? *shape_ : call.inputs[0].sizes;
    const uint32_t cells = CountCells(data);
    if (cells == 0) return;
    MaskParams params = MaskParamsOf(options_, always_, data, call);
    params.noise.needs_mask = true;
    params.normalize = Normalize::kNone;
    if (!always_ && !call.training) params.rate = 0;
    if (params.rate > 0 && !options_.seed) call.add_randomness(&params);

    // The state goes into scratch space: the output may be a slice at any address, and has no room
    // for a scale.
    const size_t state_bytes = CeilDiv<size_t>(MaskState::Bytes(cells, 1), 16) * 16;
    auto* scratch = static_cast<uint32_t*>(call.scratch(state_bytes + params.ScratchBytes()));
    params.scratch = scratch + state_bytes / 4;
    device.draw(params, {scratch, cells, Divisor(cells)}, call.stream);
    device.memory.copy(call.outputs[0].data, scratch, MaskState::MaskBytes(cells), call.stream);
  }

 private:
  const MaskOptions options_;
  const bool always_;
  const Shape shape_;
};

constexpr char kDescription[] =
    R"(Draws the mask that GPUDropblock would apply to `data`, for DropblockDoMask.

The mask is a flat uint8 array over the cells in memory order, lowest bit first, with 1 for kept,
padded with zeros to a multiple of 16 bytes.
)";

Schema MakeSchema() {
  Schema schema;
  schema.name = "DropblockGenMask";
  schema.description = kDescription;
  schema.inputs = {
      {"data", Role::kShape, "An array of 3, 4 or 5 dimensions. Only its shape is read."}};
  schema.outputs = {{"output", Role::kMask}};
  schema.arguments = {&kP,         &kBlockSize, &kMode,         &kAxes,  &kKeepProb,      &kLayout,
                      &kCalibrate, &kSeed,      &kSampleOffset, &kEdges, &kBlockFraction, &kCount,
                      &kShape};
  schema.create = Create<GenMask>;
  schema.draws = true;
  return schema;
}

}  // namespace

const Schema& GenMaskSchema() {
  static const Schema& schema = *new Schema(MakeSchema());
  return schema;
}

}  // namespace dropblock::ops
