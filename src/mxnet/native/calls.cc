#include "mxnet/native/calls.h"

#include <algorithm>

#include "mxnet/generators.h"
#include "mxnet/native/wheel_check.h"

namespace dropblock::native {
namespace {

using namespace ops;
using namespace wheel;

Call CallWithoutArrays(const OpContext& context, const std::vector<Request>& requests) {
  Call call{};
  call.training = context.is_train;
  call.on_gpu = context.run.context.device_type == kGpu;
  call.device = context.run.context.device_id;
  call.stream = call.on_gpu ? *context.run.stream : nullptr;
  call.requests = requests;
  call.add_randomness = [&context, on_gpu = call.on_gpu](MaskParams* params) {
    for (const Resource& resource : context.requested) {
      if (resource.type == kParallelRandom) AddGenerator(*resource.object, on_gpu, params);
    }
  };
  for (const Resource& resource : context.requested) {
    if (resource.type == kTempSpace) {
      call.scratch = [&resource](size_t bytes) { return Mxnet().get_space(&resource, bytes); };
    }
  }
  return call;
}

Array ArrayOf(const TBlob& blob) {
  return {blob.data, Sizes(blob.shape.begin(), blob.shape.end()), blob.type};
}

// In whatever layout it has.
Array ArrayOf(const NDArray& array) {
  Mxnet().allocate(&array);
  return {array.chunk->data + array.byte_offset, Sizes(array.shape.begin(), array.shape.end()),
          array.type};
}

bool IsReordered(const NDArray& array) { return Mxnet().onednn.is_reordered(array.chunk.get()); }

// As in CellOrder, for a whole array in nChw8c, nChw16c, nhwc or their like. Otherwise 0.
uint32_t ChannelBlockOf(const NDArray& array) {
  if (!IsReordered(array)) return 1;
  const OneDnnLayout& layout = array.chunk->onednn->layout;
  const int64_t* sizes = array.shape.begin();
  const bool is_whole = array.byte_offset == 0 && layout.ndim == array.shape.ndim &&
                        std::equal(sizes, array.shape.end(), layout.sizes) &&
                        std::equal(sizes, array.shape.end(), layout.padded_sizes);
  if (!is_whole || layout.ndim < 3 || layout.kind != OneDnnLayout::kBlocked || layout.offset ||
      layout.blocks > 1 || (layout.blocks == 1 && layout.block_axes[0] != 1)) {
    return 0;
  }
  const int64_t block = layout.blocks ? layout.block_sizes[0] : sizes[1];
  int64_t stride = block;
  for (int axis = layout.ndim - 1; axis >= 0; --axis) {
    const int64_t size = axis == 1 ? sizes[1] / block : sizes[axis];
    if (size > 1 && layout.strides[axis] != stride) return 0;
    stride *= size;
  }
  return layout.blocks || layout.strides[1] == 1 ? block : 0;
}

bool IsOverwritten(Request request) {
  return request == Request::kWrite || request == Request::kNothing;
}

// Gives the outputs the first input's layout, if the call can work in that. Returns its block,
// or 1.
uint32_t ShareLayout(const Operator& op, const std::vector<NDArray>& inputs,
                     const std::vector<Request>& requests, const std::vector<NDArray>& outputs) {
  const uint32_t block = op.TakesAnyOrder() ? ChannelBlockOf(inputs[0]) : 0;
  if (block <= 1) return 1;
  for (uint32_t i : IndicesOf(op.inputs, Role::kData)) {
    if (ChannelBlockOf(inputs[i]) != block) return 1;
  }
  const auto data = IndicesOf(op.outputs, Role::kData);
  for (uint32_t i : data) {
    if (!IsOverwritten(requests[i]) && ChannelBlockOf(outputs[i]) != block) return 1;
  }
  const auto& onednn = Mxnet().onednn;
  const bool all_take_it = std::all_of(data.begin(), data.end(), [&](uint32_t i) {
    if (requests[i] != Request::kWrite) return true;
    Mxnet().allocate(&outputs[i]);
    return onednn.set_layout(&outputs[i], inputs[0].chunk->onednn->layout) != nullptr;
  });
  onednn.submit(onednn.get_stream(), true);
  return all_take_it ? block : 1;
}

std::shared_ptr<NDArray> PlainCopyOf(const NDArray& array) {
  const auto memory = std::make_shared<std::aligned_storage_t<sizeof(NDArray), alignof(NDArray)>>();
  auto* copy = reinterpret_cast<NDArray*>(memory.get());
  Mxnet().onednn.copy_plain(copy, &array);
  return {copy, [memory](NDArray* made) { Mxnet().destroy_array(made); }};
}

}  // namespace

Call CallOf(const Operator&, const OpContext& context, const std::vector<TBlob>& inputs,
            const std::vector<Request>& requests, const std::vector<TBlob>& outputs) {
  Call call = CallWithoutArrays(context, requests);
  for (const TBlob& each : inputs) call.inputs.push_back(ArrayOf(each));
  for (const TBlob& each : outputs) call.outputs.push_back(ArrayOf(each));
  return call;
}

Call CallOf(const Operator& op, const OpContext& context, const std::vector<NDArray>& inputs,
            const std::vector<Request>& requests, const std::vector<NDArray>& outputs) {
  Call call = CallWithoutArrays(context, requests);
  call.channel_block = ShareLayout(op, inputs, requests, outputs);
  const auto must_be_plain = [&](const Port& port) {
    return port.role != Role::kShape && (port.role != Role::kData || call.channel_block == 1);
  };
  // The outputs come first, as one may be an input too. Only they are this call's to change.
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (must_be_plain(*op.outputs[i])) Mxnet().onednn.make_plain(outputs[i].chunk.get());
    call.outputs.push_back(ArrayOf(outputs[i]));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const NDArray* array = &inputs[i];
    if (must_be_plain(*op.inputs[i]) && IsReordered(*array)) {
      const auto copy = PlainCopyOf(*array);
      call.copies.push_back(copy);
      array = copy.get();
    }
    call.inputs.push_back(ArrayOf(*array));
  }
  return call;
}

}  // namespace dropblock::native
