#include "plugin/dropblock.h"

#include <algorithm>

#include "cpu/device.h"
#include "cuda/device.h"
#include "plugin/inference.h"
#include "plugin/options.h"

namespace dropblock::plugin {
namespace {

const Device& DeviceOf(const Call& call) {
  if (!call.on_gpu) return cpu::kDevice;
#ifdef DROPBLOCK_WITH_CUDA
  return cuda::kDevice;
#else
  Refuse(
      "data is on a GPU, but mxnet_dropblock was built without CUDA. Put nvcc on PATH and rebuild: "
      "DROPBLOCK_CUDA=1 pip install --force-reinstall --no-deps --no-cache-dir <its source "
      "folder>");
#endif
}

uint32_t GroupsOf(const Sizes& sizes, bool per_sample) { return per_sample ? sizes[0] : 1; }

// Nothing if the data is empty.
std::optional<State> StateOf(const Array& state, const Array& data, bool per_sample) {
  const uint32_t cells = CountCells(data.sizes);
  if (cells == 0) return {};
  const uint32_t groups = GroupsOf(data.sizes, per_sample);
  if (CountCells(state.sizes) != State::Bytes(cells, groups)) {
    Refuse("a state of shape " + FormatTuple(state.sizes) + " does not belong to data of shape " +
           FormatTuple(data.sizes));
  }
  return State{static_cast<uint32_t*>(state.data), cells, Divisor(cells / groups)};
}

Pass PassOf(const Call& call) {
  return {DType(call.inputs[0].type), call.inputs[0].data, call.outputs[0].data,
          call.requests[0] == Request::kAdd};
}

class Forward : public Operator {
 public:
  explicit Forward(const Attributes& attributes) : options_(attributes) {}

  std::vector<std::string> Inputs() const override {
    static const std::vector<std::string> plain{"data"}, with_rate{"data", "rate"};
    return options_.use_rate ? with_rate : plain;
  }

  std::vector<std::string> Outputs() const override {
    static const std::vector<std::string> plain{"output", "state"};
    static const std::vector<std::string> with_mask{"output", "mask", "state"};
    return options_.output_mask ? with_mask : plain;
  }

  bool HasAuxiliaryInputs() const override { return options_.auxiliary_rate; }
  uint32_t HiddenOutputs() const override { return 1; }
  // With a seed they go unused, but still keep MXNet from capturing the call in a CUDA graph,
  // which it could replay on another stream than the one whose workspace the call holds.
  bool NeedsGenerators() const override { return MayDrop(); }
  bool NeedsScratch() const override { return options_.ChannelsLast(); }

  bool InferShapes(std::vector<Shape>& inputs, std::vector<Shape>& outputs) const override {
    if (options_.use_rate) Unify("rate", inputs[1], Sizes{1});
    Shape& data = inputs[0];
    if (data) options_.CheckRank(*data);
    for (size_t i = 0; i + 1 < outputs.size(); ++i) data = Unify("out", outputs[i], data);
    std::fill(outputs.begin(), outputs.end() - 1, data);
    if (!data) return false;
    options_.CheckRank(*data);
    if (!IsKnown(*data)) return false;

    const size_t bytes = State::Bytes(CountCells(*data), GroupsOf(*data, PerSample()));
    Unify("state", outputs.back(), Sizes{int64_t(bytes)});
    return true;
  }

  bool InferTypes(std::vector<int>& inputs, std::vector<int>& outputs) const override {
    if (options_.use_rate) {
      if (inputs[1] == kUnknownType) inputs[1] = int(DType::kFloat32);
      RequireFloat("rate", inputs[1]);
    }
    int& data = inputs[0];
    RequireFloat("data", data);
    for (size_t i = 0; i + 1 < outputs.size(); ++i) data = Unify("out", outputs[i], data);
    RequireFloat("out", data);
    std::fill(outputs.begin(), outputs.end() - 1, data);
    Unify("state", outputs.back(), kUint8);
    return data != kUnknownType;
  }

  void Run(const Call& call) const override {
    const Device& device = DeviceOf(call);
    const auto state = StateOf(call.outputs.back(), call.inputs[0], PerSample());
    if (!state) return;
    // An output that nothing reads still has memory, so it is written all the same.
    const Pass pass = PassOf(call);
    if (MayDrop() && (options_.always || call.training)) {
      device.drop(DrawOf(call), *state, pass, call.stream);
    } else {
      device.keep(*state, pass, call.stream);
    }
    if (options_.output_mask && call.requests[1] != Request::kNothing) {
      device.unpack(*state, pass.dtype, call.outputs[1].data, call.stream);
    }
  }

  Attributes BackwardAttributes() const override {
    return {{"per_sample", PerSample() ? "True" : "False"}};
  }

 private:
  bool MayDrop() const { return options_.use_rate || options_.rate > 0; }
  bool PerSample() const { return options_.normalize == Normalize::kSample; }

  Draw DrawOf(const Call& call) const {
    Draw draw{};
    draw.tensor = options_.Describe(call.inputs[0].sizes);
    draw.sample_offset = options_.sample_offset;
    draw.calibrate = options_.calibrate;
    draw.normalize = options_.normalize;
    draw.rate = options_.rate;
    if (options_.use_rate) {
      draw.rate_array = call.inputs[1].data;
      draw.rate_dtype = DType(call.inputs[1].type);
    }
    draw.seed = options_.seed.value_or(0);
    draw.generator_count = options_.seed ? 0 : Min<int>(call.generators.size(), kMaxGenerators);
    std::copy_n(call.generators.begin(), draw.generator_count, draw.generators);
    if (const size_t bytes = draw.ScratchBytes())
      draw.scratch = static_cast<uint32_t*>(call.scratch(bytes));
    return draw;
  }

  const Options options_;
};

// Reads no mode and no rate: the state alone says what forward did.
class Backward : public Operator {
 public:
  explicit Backward(const Attributes& attributes)
      : per_sample_(AttributeReader(attributes).Flag("per_sample").value_or(false)) {}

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

template <typename Kind>
std::shared_ptr<const Operator> Parse(const Attributes& attributes) {
  return std::make_shared<Kind>(attributes);
}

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
  static const Definition backward{"_backward_GPUDropblock", nullptr, "", {},
                                   Parse<Backward>,          nullptr};
  static const Definition forward{
      "GPUDropblock",
      "Dropblock",
      kDescription,
      {
          {"data", "NDArray-or-Symbol", "float16, float32 or float64, of 3, 4 or 5 dimensions."},
          {"p", "float, optional, default=0.5", "The expected fraction of cells dropped, 0 to 1."},
          {"block_size", "int or tuple of int, optional, default=3",
           "The size of a block, or one size per spatial axis. Clipped to the map."},
          {"mode", "{'training', 'always'}, optional, default='training'",
           "Whether to drop only in training mode, or always."},
          {"axes", "tuple of int, optional, default=()",
           "Axes of data along which one mask is shared."},
          {"keep_prob", "float, optional", "1 - p. Give at most one of the two."},
          {"layout", "{'NCW', 'NCHW', 'NCDHW', 'NWC', 'NHWC', 'NDHWC'}, optional",
           "The order of data's axes. By default channels come first."},
          {"normalize", "{'batch', 'sample', 'expected', 'none'}, optional, default='batch'",
           "Scale by cells / kept cells of the tensor or of each sample, by 1 / (1 - p), or not."},
          {"calibrate", "boolean, optional, default=True",
           "False takes the paper's formula, which ignores overlap and drops less than p."},
          {"seed", "int, optional",
           "0 to 2**64 - 1. Fixes the mask. Without it, mx.random.seed governs."},
          {"sample_offset", "int, optional, default=0",
           "The index of data's first sample in a larger batch, whose mask is then sliced."},
          {"output_mask", "boolean, optional, default=False",
           "Also return the mask: 1 for kept and 0 for dropped, in data's shape and dtype."},
      },
      Parse<Forward>,
      &backward};
  return forward;
}

}  // namespace dropblock::plugin
