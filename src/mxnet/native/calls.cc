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

// In whatever layout it has.
Array ArrayOf(const NDArray& array) {
  Mxnet().allocate(&array);
  return {array.chunk->data + array.byte_offset, Sizes(array.shape.begin(), array.shape.end()),
          array.type};
}

bool IsReordered(const NDArray& array) { return Mxnet().onednn.is_reordered(array.chunk.get()); }

// As in CellOrder, for a whole array in nChw8c, nChw16c, nhwc or their like. Otherwise 0.
//
// With AVX-512, a global pooling's gradient has a cell's blocks side by side. Handing that on would
// put BatchNorm on its slow reference kernel, so it does not count.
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

// Only a graph's own array, or a new one, is given a layout. One that the user passed may be a
// view, or share its memory with NumPy.
bool CanHave(uint32_t block, const NDArray& output, Request request) {
  if (request == Request::kNothing || ChannelBlockOf(output) == block) return true;
  return request != Request::kAdd && (output.reuse || !output.chunk->data);
}

// The input whose layout the call works in, or null if it must be plain. Inputs that differ are
// settled as by MXNet's own additions, so the neighbours run the same kernels: forward takes the
// first that is reordered, and backward none.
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

  // These come first, as one may be an input too. Only outputs are this call's to change.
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
  // This comes last, as an output may hold an input that had to be copied.
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (requests[i] != Request::kNothing &&
        ChannelBlockOf(outputs[i]) != block_for(op.outputs[i])) {
      SetLayout(outputs[i], *leader);
    }
  }
  return call;
}

}  // namespace dropblock::native
