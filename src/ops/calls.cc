#include "ops/calls.h"

#include <algorithm>
#include <atomic>

#include "cpu/device.h"
#include "cpu/half.h"
#include "cuda/device.h"
#include "ops/inference.h"

namespace dropblock::ops {
namespace {

std::atomic<uint32_t> process_rank{0};
std::atomic<uint64_t> process_lineage{0};

uint32_t GroupsOf(const Sizes& sizes, bool per_sample) { return per_sample ? sizes[0] : 1; }

}  // namespace

void SetProcessIdentity(uint32_t rank, uint64_t lineage) {
  process_rank = rank;
  process_lineage = lineage;
}

ThreadIdentity& ThisThread() {
  thread_local ThreadIdentity identity;
  return identity;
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

Shape PackedShape(const Sizes& data) {
  return Sizes{int64_t(MaskState::MaskBytes(CountCells(data)))};
}

Shape StateShape(const Sizes& data, bool per_sample) { return Sizes{StateWords(data, per_sample)}; }

int64_t StateWords(const Sizes& data, bool per_sample) {
  const uint32_t cells = CountCells(data);
  return MaskState::Bytes(cells, cells ? GroupsOf(data, per_sample) : 1) / 4;
}

void RequireWords(const Array& state, int64_t words, const Sizes& data) {
  if (state.sizes.size() == 1 && state.sizes[0] == words) return;
  Refuse("a state of shape " + FormatTuple(state.sizes) + " does not belong to data of shape " +
         FormatTuple(data));
}

MaskState StateAt(uint32_t* words, const Sizes& data, bool per_sample) {
  const uint32_t cells = CountCells(data);
  return {words, cells, Divisor(cells / GroupsOf(data, per_sample))};
}

std::optional<MaskState> StateOf(const Array& state, const Array& data, bool per_sample) {
  if (CountCells(data.sizes) == 0) return {};
  RequireWords(state, StateWords(data.sizes, per_sample), data.sizes);
  return StateAt(static_cast<uint32_t*>(state.data), data.sizes, per_sample);
}

CellOrder OrderOf(const Call& call) {
  const Sizes& sizes = call.inputs[0].sizes;
  CellOrder order{call.channel_block};
  for (size_t axis = 2; axis < sizes.size(); ++axis) order.plane_cells *= sizes[axis];
  return order;
}

ApplyParams ApplyParamsOf(const Call& call, size_t input, size_t output, StateSource source) {
  return {DType(call.inputs[input].type),
          OrderOf(call),
          call.inputs[input].data,
          call.outputs[output].data,
          call.requests[output] == Request::kAdd,
          source};
}

MaskParams MaskParamsOf(const MaskOptions& options, bool always, const Sizes& data,
                        const Call& call) {
  MaskParams params{};
  params.tensor = options.TensorOf(data);
  params.sample_offset = options.sample_offset;
  params.calibrate = options.calibrate;
  params.rate = options.rate.Value();
  params.device = call.device;
  params.rank = process_rank;
  params.noise.cells = call.gpu_noise;
  params.noise.always = always;
  // The generators of different devices and processes may be in the same state. So the key of an
  // unseeded mask also depends on the device, and on the process's rank and lineage.
  if (options.seed) {
    params.seed = *options.seed;
  } else if (!call.gpu_noise) {
    params.seed =
        SequenceKey(process_lineage, call.entropy + options.salt, params.device, params.rank);
  } else {
    params.seed = process_lineage;
    params.noise.position = GpuNoise::kNoiseBits;
    params.noise.call = call.entropy + options.salt;
    params.noise.replica = params.device;
  }
  return params;
}

double FetchRate(const MaskParams& params, const Call& call) {
  const auto fetch = [&](ScalarArray array) {
    alignas(double) char copy[sizeof(double)];
    DeviceOf(call).memory.fetch(copy, array.data, SizeOf(array.dtype), call.stream);
    return cpu::Read({copy, array.dtype});
  };
  const double rate = fetch(params.rate_array);
  return params.share_array.data ? ShareOfRate(rate, fetch(params.share_array)) : ClampRate(rate);
}

}  // namespace dropblock::ops
