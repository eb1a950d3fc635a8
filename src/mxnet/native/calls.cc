#include "mxnet/native/calls.h"

#include <algorithm>

#include "cpu/order.h"
#include "mxnet/generators.h"
#include "mxnet/native/wheel_check.h"
#include "ops/calls.h"
#include "ops/inference.h"

namespace dropblock::native {
namespace {

using namespace ops;
using namespace wheel;

Call CallWithoutArrays(const OpContext& context, size_t inputs,
                       const std::vector<Request>& requests) {
  Call call{};
  call.training = context.is_train;
  call.on_gpu = context.run.context.device_type == kGpu;
  call.device = context.run.context.device_id;
  call.stream = call.on_gpu ? *context.run.stream : nullptr;
  call.requests = requests;
  call.inputs.reserve(inputs);
  call.outputs.reserve(requests.size());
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

// Returns the array's memory as it is, without converting it from any oneDNN layout.
Array ArrayOf(const NDArray& array) {
  Mxnet().allocate(&array);
  return {array.chunk->data + array.byte_offset, Sizes(array.shape.begin(), array.shape.end()),
          array.type};
}

bool IsReordered(const NDArray& array) { return Mxnet().onednn.is_reordered(array.chunk.get()); }

// Returns the array's CellOrder::channel_block. That is 1 for a plain array, and the number of
// adjacent channels for a whole array in nChw8c, nChw16c, nhwc or a similar layout. Returns 0 for
// any other layout, and for a part of a reordered array.
//
// With AVX-512, a global pooling's gradient comes in a layout that has all of a cell's channel
// blocks side by side. That layout also gives 0, because passing it on would put BatchNorm on its
// slow reference kernel.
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

void SetLayout(const NDArray& array, const NDArray& like) {
  const auto& onednn = Mxnet().onednn;
  Mxnet().allocate(&array);
  const bool took_it = onednn.set_layout(&array, like.chunk->onednn->layout);
  onednn.submit(onednn.get_stream(), true);
  if (!took_it) Refuse("out is a view of an array that has no memory yet");
}

// Whether an output can be written with this channel block. The call may change the layout only of
// a graph's own array or of a new array. An array that the user passed may be a view, or may share
// its memory with NumPy.
bool CanHave(uint32_t block, const NDArray& output, Request request) {
  if (request == Request::kNothing || ChannelBlockOf(output) == block) return true;
  return request != Request::kAdd && (output.reuse || !output.chunk->data);
}

// Returns the input whose layout the call works in, or null if the call must use the plain layout.
// If the inputs differ, this chooses as MXNet's own additions do, so that the neighbouring
// operators run the same kernels. A forward call takes the layout of the first reordered input. A
// backward call uses the plain layout if any kData input is plain.
const NDArray* ChooseLayout(const Operator& op, const std::vector<NDArray>& inputs,
                            const std::vector<Request>& requests,
                            const std::vector<NDArray>& outputs) {
  const NDArray* leader = nullptr;
  for (uint32_t i : IndicesOf(op.inputs, Role::kData)) {
    if (!IsReordered(inputs[i]) && op.schema.is_backward) return nullptr;
    if (!leader && IsReordered(inputs[i])) leader = &inputs[i];
  }
  const uint32_t block = leader && op.TakesAnyOrder() ? ChannelBlockOf(*leader) : 0;
  if (block <= 1 || DType(leader->type) != DType::kFloat32) return nullptr;
  for (uint32_t i : IndicesOf(op.outputs, Role::kData)) {
    if (!CanHave(block, outputs[i], requests[i])) return nullptr;
  }
  return leader;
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
  Call call = CallWithoutArrays(context, inputs.size(), requests);
  for (const TBlob& each : inputs) call.inputs.push_back(ArrayOf(each));
  for (const TBlob& each : outputs) call.outputs.push_back(ArrayOf(each));
  return call;
}

Call CallOf(const Operator& op, const OpContext& context, const std::vector<NDArray>& inputs,
            const std::vector<Request>& requests, const std::vector<NDArray>& outputs) {
  Call call = CallWithoutArrays(context, inputs.size(), requests);
  const NDArray* leader = ChooseLayout(op, inputs, requests, outputs);
  call.channel_block = leader ? ChannelBlockOf(*leader) : 1;
  const auto block_for = [&](const Port* port) {
    return port->role == Role::kData ? call.channel_block : 1;
  };

  // The outputs are made plain first, because an output may also be an input. The call may reorder
  // only its outputs in place, so an input in the wrong layout is copied.
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (block_for(op.outputs[i]) == 1) Mxnet().onednn.make_plain(outputs[i].chunk.get());
    call.outputs.push_back(ArrayOf(outputs[i]));
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.inputs.push_back(ArrayOf(inputs[i]));
    const uint32_t block = block_for(op.inputs[i]);
    if (op.inputs[i]->role == Role::kShape || ChannelBlockOf(inputs[i]) == block) continue;
    Array& input = call.inputs.back();
    if (IsReordered(inputs[i])) {
      const auto plain = PlainCopyOf(inputs[i]);
      input.data = ArrayOf(*plain).data;
      call.copies.push_back(plain);
    }
    if (block > 1) {
      const auto copy =
          cpu::CopyInOrder(static_cast<float*>(input.data), CountCells(input.sizes), OrderOf(call));
      input.data = copy.get();
      call.copies.push_back(copy);
    }
  }
  // The outputs get their new layout last, because an output may share memory with an input that
  // first had to be copied in its old layout.
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (requests[i] != Request::kNothing &&
        ChannelBlockOf(outputs[i]) != block_for(op.outputs[i])) {
      SetLayout(outputs[i], *leader);
    }
  }
  return call;
}

}  // namespace dropblock::native
