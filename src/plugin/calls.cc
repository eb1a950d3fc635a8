#include "plugin/calls.h"

#include <algorithm>
#include <atomic>

#include "cpu/device.h"
#include "cuda/device.h"
#include "plugin/inference.h"

namespace dropblock::plugin {
namespace {

std::atomic<uint32_t> process_rank{0};
std::atomic<uint64_t> process_lineage{0};

uint32_t GroupsOf(const Sizes& sizes, bool per_sample) { return per_sample ? sizes[0] : 1; }

}  // namespace

void SetProcessIdentity(uint32_t rank, uint64_t lineage) {
  process_rank = rank;
  process_lineage = lineage;
}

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

Shape StateShape(const Sizes& data, bool per_sample) {
  const uint32_t cells = CountCells(data);
  return Sizes{int64_t(State::Bytes(cells, cells ? GroupsOf(data, per_sample) : 1))};
}

std::optional<State> StateOf(const Array& state, const Array& data, bool per_sample) {
  const uint32_t cells = CountCells(data.sizes);
  if (cells == 0) return {};
  if (state.sizes != StateShape(data.sizes, per_sample)) {
    Refuse("a state of shape " + FormatTuple(state.sizes) + " does not belong to data of shape " +
           FormatTuple(data.sizes));
  }
  return State{static_cast<uint32_t*>(state.data), cells,
               Divisor(cells / GroupsOf(data.sizes, per_sample))};
}

Pass PassOf(const Call& call) {
  return {DType(call.inputs[0].type), call.inputs[0].data, call.outputs[0].data,
          call.requests[0] == Request::kAdd};
}

Draw DrawOf(const MaskOptions& options, const Sizes& data, const Call& call) {
  Draw draw{};
  draw.tensor = options.Describe(data);
  draw.sample_offset = options.sample_offset;
  draw.calibrate = options.calibrate;
  draw.rate = options.amount.Rate();
  draw.device = call.device;
  draw.rank = process_rank;
  if (options.seed) {
    draw.seed = *options.seed;
  } else {
    // Replicas may hold generators in one and the same state.
    draw.seed = SequenceKey(process_lineage, call.entropy, draw.device, draw.rank);
    draw.generator_count = Min<int>(call.generators.size(), kMaxGenerators);
    std::copy_n(call.generators.begin(), draw.generator_count, draw.generators);
  }
  return draw;
}

double FetchRate(Draw draw, const Call& call) {
  double copies[2], *copy = copies;
  for (Numbers* array : {&draw.rate_array, &draw.share_array}) {
    if (!array->data) continue;
    DeviceOf(call).fetch(copy, array->data, SizeOf(array->dtype), call.stream);
    array->data = copy++;
  }
  return cpu::RateOf(draw);
}

}  // namespace dropblock::plugin
