#include "plugin/portable.h"

#include <mxnet/lib_api.h>

#include <atomic>
#include <cstdlib>
#include <numeric>

#include "plugin/calls.h"
#include "plugin/definitions.h"
#include "plugin/inference.h"
#include "plugin/records.h"

namespace dropblock::plugin {
namespace {

using namespace mxnet::ext;
using Dictionary = std::unordered_map<std::string, std::string>;
using Dimensions = std::vector<std::vector<unsigned>>;

// In three dimensions, as MXNet makes room for one too few for each input of unknown rank.
const Sizes kNoiseShape{4, 4, 4};
constexpr int kNoiseCells = 64;

std::atomic<int (*)()> current_cpu{[] { return 0; }};

// lib_api has no way to order a change among the calls, so the package waits for them first.
struct DrainedQueue : CallQueue {
  void Push(std::function<void()> change) override { change(); }
  bool NeedsWait() const override { return true; }
};

Array ArrayOf(const MXTensor& tensor) { return {tensor.data_ptr, tensor.shape, tensor.dtype}; }

Call CallOn(const MXTensor& tensor, const OpResource& resource) {
  Call call{};
  call.on_gpu = tensor.ctx.dev_type == "gpu";
  call.device = tensor.ctx.dev_id;
  call.stream = resource.get_cuda_stream();
  call.scratch = [&resource, on_gpu = call.on_gpu](size_t bytes) {
    return on_gpu ? resource.alloc_gpu(bytes) : resource.alloc_cpu(bytes);
  };
  call.requests.assign(3, Request::kWrite);
  return call;
}

void ReadNoise(const MXTensor& tensor, const OpResource& resource, Call* call) {
  float noise[kNoiseCells];
  DeviceOf(*call).fetch(noise, tensor.data_ptr, sizeof(noise), call->stream);
  call->training = noise[0] != 1;  // in training, a cell is 0 or 2
  for (float cell : noise) call->entropy = call->entropy << 1 | (cell != 0);
  // A layer's noise has to tell the mode, and so holds no key outside training.
  if (!call->training) {
    call->generators = {call->on_gpu ? static_cast<void*>(resource.get_gpu_rand_states())
                                     : resource.get_cpu_rand_states()};
  }
}

// An executor that mirrors a node runs it twice. The noise stays the same, but a counter moves.
void RefuseMirroredCounter(const Dictionary& attributes) {
  const char* mirror = getenv("MXNET_BACKWARD_DO_MIRROR");
  if ((attributes.count("use_counter") || attributes.count("first_call")) &&
      ((mirror && atoi(mirror)) || attributes.count("__force_mirroring__"))) {
    Refuse(
        "MXNET_BACKWARD_DO_MIRROR or force_mirroring would give a seeded layer a wrong gradient. "
        "Turn it off");
  }
}

void RunForward(const Operator& op, RecordView* view, const std::vector<MXTensor>& inputs,
                const std::vector<MXTensor>& outputs, const OpResource& resource) {
  Call call = CallOn(inputs.front(), resource);
  call.view = view;
  ReadNoise(inputs.back(), resource, &call);
  for (const MXTensor& tensor : inputs) call.inputs.push_back(ArrayOf(tensor));
  for (const MXTensor& tensor : outputs) call.outputs.push_back(ArrayOf(tensor));
  op.Run(call);
}

// The inputs are the outputs' gradients, the inputs and the outputs, so the state comes last.
void RunBackward(const Operator& op, const std::vector<MXTensor>& inputs,
                 std::vector<MXTensor>& gradients, const OpResource& resource) {
  Call call = CallOn(inputs.front(), resource);
  call.inputs = {ArrayOf(inputs.front()), ArrayOf(inputs.back())};
  call.outputs = {ArrayOf(gradients.front())};
  BackwardDefinition().parse(op.BackwardAttributes())->Run(call);
  for (size_t i = 1; i < gradients.size(); ++i) {
    const MXTensor& unused = gradients[i];
    const size_t size = unused.dtype == kUint8 ? 1 : SizeOf(DType(unused.dtype));
    if (unused.data_ptr) DeviceOf(call).clear(unused.data_ptr, unused.size() * size, call.stream);
  }
}

// lib_api's callbacks carry no context, so each operator needs its own.
template <const Definition& (*kDefinition)(), int kNoiseInputs>
struct Callbacks {
  // Errors are thrown: those that lib_api collects are never cleared.
  template <typename Work>
  static MXReturnValue Named(Work work) try {
    work();
    return MX_SUCCESS;
  } catch (const std::exception& error) {
    Refuse(kDefinition().name + (": " + std::string(error.what())));
  }

  static auto Parse(const Dictionary& attributes) {
    return kDefinition().parse({attributes.begin(), attributes.end()});
  }

  template <typename Work>
  static MXReturnValue With(const Dictionary& attributes, Work work) {
    return Named([&] { work(*Parse(attributes)); });
  }

  static void RequireNoise(const Operator& op, size_t inputs) {
    if (kNoiseInputs == 0) {
      Refuse(
          "this graph needs the full registration, which is off here. Convert it with "
          "mxnet_dropblock.portable_symbol(mx.sym.load(file)).save(file)");
    }
    RequireInputCount(op.Inputs().size() + 1, inputs);
  }

  static MXReturnValue Count(const Dictionary& attributes, int* inputs, int* outputs) {
    return With(attributes, [&](const Operator& op) {
      *inputs = op.Inputs().size() + kNoiseInputs;
      *outputs = op.Outputs().size();
    });
  }

  static MXReturnValue ListAuxiliary(const Dictionary& attributes, std::vector<int>* indices) {
    return With(attributes, [&](const Operator& op) {
      indices->resize(op.HasAuxiliaryInputs() ? op.Inputs().size() - 1 : 0);
      std::iota(indices->begin(), indices->end(), 1);
    });
  }

  static MXReturnValue InferTypes(const Dictionary& attributes, std::vector<int>* inputs,
                                  std::vector<int>* outputs) {
    return With(attributes, [&](const Operator& op) {
      RequireNoise(op, inputs->size());
      Unify("noise", inputs->back(), int(DType::kFloat32));
      outputs->assign(outputs->size(), kUnknownType);
      op.InferTypes(*inputs, *outputs);
    });
  }

  static MXReturnValue InferShapes(const Dictionary& attributes, Dimensions* inputs,
                                   Dimensions* outputs) {
    return With(attributes, [&](const Operator& op) {
      RequireNoise(op, inputs->size());
      RefuseMirroredCounter(attributes);
      std::vector<Shape> in(inputs->size()), out(outputs->size());
      for (size_t i = 0; i < in.size(); ++i) {
        for (int size : (*inputs)[i]) (in[i] = in[i].value_or(Sizes{}))->push_back(size);
      }
      Unify("noise", in.back(), kNoiseShape);
      // lib_api cannot say that a shape is known only in part.
      if (!op.InferShapes(in, out)) return;
      for (size_t i = 0; i < in.size(); ++i) {
        if (in[i]) (*inputs)[i].assign(in[i]->begin(), in[i]->end());
      }
      for (size_t i = 0; i < out.size(); ++i) (*outputs)[i].assign(out[i]->begin(), out[i]->end());
    });
  }

  static MXReturnValue Forward(const Dictionary& attributes, std::vector<MXTensor>* inputs,
                               std::vector<MXTensor>* outputs, const OpResource& resource) {
    return With(attributes,
                [&](const Operator& op) { RunForward(op, nullptr, *inputs, *outputs, resource); });
  }

  static MXReturnValue Backward(const Dictionary& attributes, std::vector<MXTensor>* inputs,
                                std::vector<MXTensor>* gradients, const OpResource& resource) {
    return With(attributes,
                [&](const Operator& op) { RunBackward(op, *inputs, *gradients, resource); });
  }

  class NodeState : public CustomStatefulOp {
   public:
    NodeState(const Dictionary* attributes, const MXContext* context) : op_(Parse(*attributes)) {
      static const auto& queue = *new std::shared_ptr<CallQueue>(new DrainedQueue);
      if (!op_->Follows()) return;
      const bool gpu = context->dev_type == "gpu";
      view_ =
          op_->Follows()->ViewOn(KeyOf(gpu, gpu ? context->dev_id : current_cpu.load()()), queue);
    }

    MXReturnValue Forward(std::vector<MXTensor>* inputs, std::vector<MXTensor>* outputs,
                          const OpResource& resource) override {
      return Named([&] { RunForward(*op_, view_.get(), *inputs, *outputs, resource); });
    }

    MXReturnValue Backward(std::vector<MXTensor>* inputs, std::vector<MXTensor>* gradients,
                           const OpResource& resource) override {
      return Named([&] { RunBackward(*op_, *inputs, *gradients, resource); });
    }

   private:
    const std::shared_ptr<const Operator> op_;
    std::shared_ptr<RecordView> view_;
  };

  static MXReturnValue CreateState(const Dictionary& attributes, const MXContext& context,
                                   const Dimensions&, std::vector<int>, CustomStatefulOp** state) {
    return Named([&] { *state = CustomStatefulOp::create<NodeState>(&attributes, &context); });
  }

  static void Register(const std::string& prefix) {
    static const std::string name = prefix + kDefinition().name;
    CustomOp& op = Registry<CustomOp>::get()->add(name.c_str());
    op.setParseAttrs(Count).setInferType(InferTypes).setInferShape(InferShapes);
    op.setMutateInputs(ListAuxiliary);
    if (kNoiseInputs && kDefinition().is_stateful) {
      op.setCreateOpState(CreateState, "cpu").setCreateOpState(CreateState, "gpu");
      return;
    }
    op.setForward(Forward, "cpu").setForward(Forward, "gpu");
    if (kDefinition().gradient == Gradient::kFromState) {
      op.setBackward(Backward, "cpu").setBackward(Backward, "gpu");
    }
  }
};

template <int kNoiseInputs>
void RegisterPublicOperators(const std::string& prefix) {
  Callbacks<DropblockDefinition, kNoiseInputs>::Register(prefix);
  Callbacks<SecondNameDefinition, kNoiseInputs>::Register(prefix);
  Callbacks<GenMaskDefinition, kNoiseInputs>::Register(prefix);
  Callbacks<DoMaskDefinition, kNoiseInputs>::Register(prefix);
}

}  // namespace

void RegisterPortableOperators() {
  RegisterPublicOperators<1>("_portable_");
  Callbacks<BackwardDefinition, 1>::Register("_portable_");
}

void SetCurrentCpuGetter(int (*current)()) { current_cpu = current; }

// lib_api itself registers the backward operator's name, as GPUDropblock's twin.
void RegisterPlaceholders() { RegisterPublicOperators<0>(""); }

}  // namespace dropblock::plugin
