// DropblockGenMask and DropblockDoMask: the two halves of GPUDropblock.
#include "plugin/calls.h"
#include "plugin/definitions.h"
#include "plugin/inference.h"

namespace dropblock::plugin {
namespace {

Shape MaskShape(const Sizes& data) { return Sizes{int64_t(State::MaskBytes(CountCells(data)))}; }

class GenMask : public Operator {
 public:
  explicit GenMask(AttributeReader& reader)
      : options_(reader),
        always_(ReadAlways(reader, true)),
        shape_(reader.Integers("shape", "a tuple of sizes", IsKnown)) {
    reader.RefuseTheRest();
  }

  std::vector<std::string> Inputs() const override { return {"data"}; }
  std::vector<std::string> Outputs() const override { return {"output"}; }
  bool WorksInPlace() const override { return false; }
  bool NeedsGenerators() const override { return true; }
  bool NeedsScratch() const override { return true; }

  bool InferShapes(std::vector<Shape>& inputs, std::vector<Shape>& outputs) const override {
    const Shape& data = shape_ ? shape_ : inputs[0];
    if (!data) return false;
    options_.CheckRank(*data);
    if (!IsKnown(*data)) return false;
    // So that no attribute alone can ask for memory, `shape` comes with an array of the result's.
    if (shape_ && inputs[0] != MaskShape(*data)) {
      Refuse("shape=" + FormatTuple(*shape_) + " is for mxnet_dropblock.gen_mask");
    }
    Unify("out", outputs[0], MaskShape(*data));
    return true;
  }

  bool InferTypes(std::vector<int>& inputs, std::vector<int>& outputs) const override {
    Unify("out", outputs[0], kUint8);
    return inputs[0] != kUnknownType;
  }

  void Run(const Call& call) const override {
    const Device& device = DeviceOf(call);
    const Sizes& data = shape_ ? *shape_ : call.inputs[0].sizes;
    const uint32_t cells = CountCells(data);
    if (cells == 0) return;
    Draw draw = DrawOf(options_, data, call);
    if (!always_ && !call.training) draw.rate = 0;
    if (draw.rate == 0) draw.generator_count = 0;

    // The output may be a slice at any address, and has no room for a scale.
    const size_t state_bytes = CeilDiv<size_t>(State::Bytes(cells, 1), 16) * 16;
    auto* scratch = static_cast<uint32_t*>(call.scratch(state_bytes + draw.ScratchBytes()));
    draw.scratch = scratch + state_bytes / 4;
    device.generate(draw, {scratch, cells, Divisor(cells)},
                    static_cast<uint8_t*>(call.outputs[0].data), call.stream);
  }

 private:
  const MaskOptions options_;
  const bool always_;
  const Shape shape_;
};

// Its state holds a copy of the mask, so the gradient stays right if the mask is overwritten.
class DoMask : public Operator {
 public:
  explicit DoMask(AttributeReader& reader)
      : normalize_(ReadNormalize(reader)), always_(ReadAlways(reader, true)), amount_(reader) {
    reader.RefuseTheRest();
    if (normalize_ == Normalize::kExpected && !amount_.IsGiven()) {
      Refuse("normalize='expected' needs the p or keep_prob that the mask was drawn with");
    }
  }

  std::vector<std::string> Inputs() const override { return {"data", "mask"}; }
  std::vector<std::string> Outputs() const override { return {"output", "state"}; }
  uint32_t HiddenOutputs() const override { return 1; }
  // They go unused, but keep MXNet from capturing the call in a CUDA graph, which it could replay
  // on another stream than the one whose workspace the call holds.
  bool NeedsGenerators() const override { return true; }

  bool InferShapes(std::vector<Shape>& inputs, std::vector<Shape>& outputs) const override {
    const Shape& data = inputs[0] = Unify("out", outputs[0], inputs[0]);
    if (!data || !IsKnown(*data)) return false;
    if (data->empty()) Refuse("data must not be a scalar");
    Unify(("the mask for data of shape " + FormatTuple(*data)).c_str(), inputs[1],
          MaskShape(*data));
    Unify("state", outputs[1], StateShape(*data, PerSample()));
    return true;
  }

  bool InferTypes(std::vector<int>& inputs, std::vector<int>& outputs) const override {
    Unify("mask", inputs[1], kUint8);
    return InferPassTypes(inputs[0], outputs);
  }

  void Run(const Call& call) const override {
    const Device& device = DeviceOf(call);
    const auto state = StateOf(call.outputs[1], call.inputs[0], PerSample());
    if (!state) return;
    if (!always_ && !call.training) return device.keep(*state, PassOf(call), call.stream);
    const Given given{static_cast<const uint8_t*>(call.inputs[1].data), normalize_, amount_.Rate()};
    device.adopt(given, *state, PassOf(call), call.stream);
  }

  Attributes BackwardAttributes() const override {
    return {{"per_sample", PerSample() ? "True" : "False"}};
  }

 private:
  bool PerSample() const { return normalize_ == Normalize::kSample; }

  const Normalize normalize_;
  const bool always_;
  const Amount amount_;
};

constexpr char kMode[] = "{'training', 'always'}, optional, default='always'";

constexpr char kGenMaskDescription[] =
    R"(Draws the mask that GPUDropblock would apply to `data`, for DropblockDoMask.

The mask is a flat uint8 array over the cells in memory order, lowest bit first, with 1 for kept,
padded with zeros to a multiple of 16 bytes.
)";

constexpr char kDoMaskDescription[] =
    R"(Applies a packed mask: zeroes the cells that it drops, and scales up the rest.

Example::

  mask = mx.nd.DropblockGenMask(branch, p=0.1, block_size=7)
  y = mx.nd.DropblockDoMask(branch, mask) + mx.nd.DropblockDoMask(shortcut, mask)
)";

}  // namespace

const Definition& GenMaskDefinition() {
  static const Definition definition{
      "DropblockGenMask",
      kGenMaskDescription,
      {
          {"data", "NDArray-or-Symbol", "Of 3, 4 or 5 dimensions. Only its shape is read."},
          help::kP,
          help::kBlockSize,
          {"mode", kMode, "With 'training', the mask keeps every cell outside training mode."},
          help::kAxes,
          help::kKeepProb,
          help::kLayout,
          help::kCalibrate,
          help::kSeed,
          help::kSampleOffset,
      },
      Parse<GenMask>,
      Gradient::kZero};
  return definition;
}

const Definition& DoMaskDefinition() {
  static const Definition definition{
      "DropblockDoMask",
      kDoMaskDescription,
      {
          {"data", "NDArray-or-Symbol", "float16, float32 or float64."},
          {"mask", "NDArray-or-Symbol", "A packed mask for as many cells as data has."},
          help::kNormalize,
          {"mode", kMode, "With 'training', the mask is ignored outside training mode."},
          {"p", "float, optional", "The rate of the mask, which normalize='expected' needs."},
          help::kKeepProb,
      },
      Parse<DoMask>,
      Gradient::kFromState};
  return definition;
}

}  // namespace dropblock::plugin
