#include "mxnet/lib_api/portable.h"

#include <mxnet/lib_api.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "mxnet/generators.h"
#include "mxnet/lib_api/packed_nodes.h"
#include "mxnet/lib_api/shared_state.h"
#include "mxnet/lib_api/types.h"
#include "ops/calls.h"
#include "ops/inference.h"
#include "ops/operators.h"
#include "ops/records.h"

namespace dropblock::lib_api {
namespace {

using namespace mxnet::ext;
using namespace ops;

// MXNet copies the sizes of all inputs into one buffer, and makes that buffer one element too short
// for each input of unknown rank. The noise's three dimensions keep the buffer from being empty in
// that case, although it is still too short.
const Sizes kNoiseShape{4, 4, 4};

// How a registered operator learns whether it is training.
enum class Form {
  // It never learns the mode. The full registration replaces it, or else it refuses to run.
  kPlaceholder,
  // It reads the mode from its last input, the noise. Graphs use this form.
  kWithNoise,
  // It reads the mode as kWithNoise does, but has no state of its own (see shared_state.h). Its
  // attributes are packed into the one attribute `packed` (see packed_nodes.h).
  kStateless,
  // It reads the mode from an attribute, because Python knows the mode of a call outside a graph.
  kEager,
};

bool IsTraining(const Dictionary& attributes) {
  const auto found = attributes.find("__training__");
  return found != attributes.end() && found->second == "True";
}

// Returns what a change of a record must wait for, if this operator's calls follow the record. A
// private operator appears only in graphs that the package makes and runs, so the package notes its
// calls. A public operator may be run in ways that the package never sees, so a change must wait
// for everything. No change has to wait for an eager call, because that call's attributes hold its
// layer's values.
Wait WaitFor(const Schema& schema, Form form) {
  if (form == Form::kEager) return Wait::kForNothing;
  return schema.IsPublic() ? Wait::kForEverything : Wait::kForNotedCalls;
}

Array ArrayOf(const MXTensor& tensor) { return {tensor.data_ptr, tensor.shape, tensor.dtype}; }

std::vector<Array> ArraysOf(const std::vector<MXTensor>& tensors) {
  std::vector<Array> arrays(tensors.size());
  std::transform(tensors.begin(), tensors.end(), arrays.begin(), ArrayOf);
  return arrays;
}

// Builds the Call for these arrays. Every request is kWrite, because lib_api can only overwrite an
// output.
Call CallOf(const MXContext& context, std::vector<Array> inputs, std::vector<Array> outputs,
            const OpResource& resource) {
  Call call{};
  call.on_gpu = context.dev_type == "gpu";
  call.device = context.dev_id;
  call.stream = resource.get_cuda_stream();
  call.scratch = [&resource, on_gpu = call.on_gpu](size_t bytes) {
    return on_gpu ? resource.alloc_gpu(bytes) : resource.alloc_cpu(bytes);
  };
  call.requests.assign(outputs.size(), Request::kWrite);
  call.inputs = std::move(inputs);
  call.outputs = std::move(outputs);
  return call;
}

void AddGeneratorOf(const OpResource& resource, bool on_gpu, MaskParams* params) {
  void* states =
      on_gpu ? static_cast<void*>(resource.get_gpu_rand_states()) : resource.get_cpu_rand_states();
  AddGenerator(states, on_gpu, params);
}

void ReadNoise(const MXTensor& tensor, const OpResource& resource, Call* call) {
  const auto* noise = static_cast<const float*>(tensor.data_ptr);
  call->gpu_noise = call->on_gpu ? noise : nullptr;
  call->training = call->on_gpu || SaysTraining(noise);
  for (int i = 0; !call->on_gpu && i < kNoiseCells; ++i) {
    call->entropy = call->entropy << 1 | (noise[i] != 0);
  }
  // Outside training the noise holds no random bits, but a layer in 'always' mode needs some.
  call->add_randomness = [&resource, call](MaskParams* params) {
    if (call->on_gpu ? !params->noise.always : call->training) return;
    AddGeneratorOf(resource, call->on_gpu, params);
  };
}

// An executor that mirrors a node runs it again for the backward pass. An unseeded node then draws
// the same mask, because its noise is the same. A seeded layer would advance its sequence and draw
// another mask, so it is refused.
void RefuseMirroredCounter(const Dictionary& attributes) {
  const char* mirror = getenv("MXNET_BACKWARD_DO_MIRROR");
  const auto forced = attributes.find("__force_mirroring__");
  if ((attributes.count("use_counter") || attributes.count("first_call")) &&
      ((mirror && atoi(mirror)) || (forced != attributes.end() && forced->second != "False"))) {
    Refuse(
        "MXNET_BACKWARD_DO_MIRROR or force_mirroring would give a seeded layer a wrong gradient. "
        "Turn it off");
  }
}

// `training` is read only in the eager form. `origin` is null for an operator that is never a
// layer.
void RunForward(const Operator& op, Form form, bool training, const Origin* origin,
                const std::vector<MXTensor>& inputs, const std::vector<MXTensor>& outputs,
                const OpResource& resource) {
  Call call = CallOf(inputs[0].ctx, ArraysOf(inputs), ArraysOf(outputs), resource);
  std::vector<std::shared_ptr<RecordView>> views;
  if (origin) {
    for (Record* record : op.Follows()) views.push_back(origin->ViewOf(record));
    call.views = views.data();
  }
  if (form == Form::kEager) {
    call.training = training;
    call.attributes_are_current = true;
    call.add_randomness = [&resource, on_gpu = call.on_gpu](MaskParams* params) {
      AddGeneratorOf(resource, on_gpu, params);
    };
  } else {
    ReadNoise(inputs[op.inputs.size()], resource, &call);
  }
  if (origin) call.entropy += origin->salt;
  op.Run(call);
}

// `given` holds the outputs' gradients, then all the inputs, and then the outputs.
void RunBackward(const Operator& op, const Operator& backward, const std::vector<MXTensor>& given,
                 const std::vector<MXTensor>& gradients, const OpResource& resource) {
  const size_t first_input = op.outputs.size(), first_output = first_input + gradients.size();
  std::vector<Array> inputs, outputs;
  for (uint32_t i : IndicesOf(op.outputs, Role::kData)) inputs.push_back(ArrayOf(given[i]));
  for (const char* name : op.schema.saved) {
    const auto [is_output, index] = *op.Find(name);
    inputs.push_back(ArrayOf(given[(is_output ? first_output : first_input) + index]));
  }
  for (uint32_t i : IndicesOf(op.inputs, Role::kData)) outputs.push_back(ArrayOf(gradients[i]));
  const Call call = CallOf(given[0].ctx, std::move(inputs), std::move(outputs), resource);
  backward.Run(call);
  // This loop leaves out the noise and any input after it, since nothing reads their gradients.
  for (size_t i = 0; i < op.inputs.size(); ++i) {
    const MXTensor& each = gradients[i];
    if (op.inputs[i]->role == Role::kData || !each.data_ptr) continue;
    const size_t size = each.dtype == kUint8 ? 1 : SizeOf(DType(each.dtype));
    DeviceOf(call).memory.clear(each.data_ptr, each.size() * size, call.stream);
  }
}

// The callbacks for one form of the operator kSchemas[kIndex]. lib_api passes no user data to a
// callback, so each operator needs its own functions.
template <size_t kIndex, Form kForm>
struct Callbacks {
  static constexpr int kNoiseInputs = kForm == Form::kWithNoise || kForm == Form::kStateless;

  static const Schema& TheSchema() { return kSchemas[kIndex](); }

  // Runs `work`, and puts the operator's name before any error. The error is thrown, and not
  // reported through lib_api's list of messages, because that list is never cleared.
  template <typename Work>
  static MXReturnValue Named(Work work) try {
    work();
    return MX_SUCCESS;
  } catch (const std::exception& error) {
    Refuse(TheSchema().name + (": " + std::string(error.what())));
  }

  static std::shared_ptr<const Operator> ParseNode(const Dictionary& attributes) {
    if (kForm == Form::kStateless) return Unpack(attributes.at("packed"))->forward;
    return Parse(TheSchema(), {attributes.begin(), attributes.end()});
  }

  template <typename Work>
  static MXReturnValue With(const Dictionary& attributes, Work work) {
    return Named([&] { work(*ParseNode(attributes)); });
  }

  // Calls `work` with the node's Signature, which parses only the attributes that decide the ports.
  // That saves time, because MXNet asks for a node's ports several times in each call.
  template <typename Work>
  static MXReturnValue WithSignature(const Dictionary& attributes, Work work) {
    if (kForm == Form::kStateless) return With(attributes, work);
    return Named([&] {
      const Attributes all(attributes.begin(), attributes.end());
      work(Signature(TheSchema(), AttributeReader(all)));
    });
  }

  static void RequireInputs(const Operator& op, size_t inputs) {
    if (kForm == Form::kPlaceholder) {
      Refuse(
          "this graph needs the full registration, which is off here. Convert it with "
          "mxnet_dropblock.portable_symbol(mx.sym.load(file)).save(file)");
    }
    RequireInputCount(op.inputs.size() + kNoiseInputs, inputs);
  }

  static MXReturnValue Count(const Dictionary& attributes, int* inputs, int* outputs) {
    const auto count = [&](const Signature& node) {
      *inputs = node.inputs.size() + kNoiseInputs;
      *outputs = node.outputs.size();
    };
    // This is MXNet's first question about a node, so it is the time to refuse a user's bad
    // attributes. MXNet would leak memory if they were refused later, with the shapes. The eager
    // call of a layer can skip the check, because the layer checked its arguments when it got them.
    const bool is_checked = kForm == Form::kEager && attributes.count("__layer__");
    const bool refuses = TheSchema().IsPublic() && !is_checked;
    return refuses ? With(attributes, count) : WithSignature(attributes, count);
  }

  static MXReturnValue ListAuxiliary(const Dictionary& attributes, std::vector<int>* indices) {
    return WithSignature(attributes, [&](const Signature& node) {
      for (uint32_t index : node.AuxiliaryInputs()) indices->push_back(index);
    });
  }

  static MXReturnValue InferTypes(const Dictionary& attributes, std::vector<int>* inputs,
                                  std::vector<int>* outputs) {
    return With(attributes, [&](const Operator& op) {
      RequireInputs(op, inputs->size());
      if (kNoiseInputs) Unify("noise", inputs->back(), int(DType::kFloat32));
      outputs->assign(outputs->size(), kUnknownType);
      op.InferTypes(*inputs, *outputs);
    });
  }

  static MXReturnValue InferShapes(const Dictionary& attributes, Dimensions* inputs,
                                   Dimensions* outputs) {
    return With(attributes, [&](const Operator& op) {
      RequireInputs(op, inputs->size());
      if (kNoiseInputs) RefuseMirroredCounter(attributes);
      std::vector<Shape> in(inputs->size()), out(outputs->size());
      for (size_t i = 0; i < in.size(); ++i) {
        for (int size : (*inputs)[i]) (in[i] = in[i].value_or(Sizes{}))->push_back(size);
      }
      if (kNoiseInputs) Unify("noise", in.back(), kNoiseShape);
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
    return With(attributes, [&](const Operator& op) {
      const auto origin =
          kForm == Form::kStateless ? TakeOrigin((*inputs)[op.inputs.size()].data_ptr) : nullptr;
      RunForward(op, kForm, IsTraining(attributes), origin.get(), *inputs, *outputs, resource);
    });
  }

  static MXReturnValue Backward(const Dictionary& attributes, std::vector<MXTensor>* inputs,
                                std::vector<MXTensor>* gradients, const OpResource& resource) {
    return With(attributes, [&](const Operator& op) {
      const auto backward =
          kForm == Form::kStateless ? Unpack(attributes.at("packed"))->backward : BackwardOf(op);
      RunBackward(op, *backward, *inputs, *gradients, resource);
    });
  }

  class NodeState : public CustomStatefulOp {
   public:
    NodeState(const Dictionary* attributes, const MXContext* context)
        : op_(ParseNode(*attributes)),
          training_(IsTraining(*attributes)),
          origin_(op_->Follows(), context->dev_type == "gpu", context->dev_id,
                  WaitFor(TheSchema(), kForm)) {}

    MXReturnValue Forward(std::vector<MXTensor>* inputs, std::vector<MXTensor>* outputs,
                          const OpResource& resource) override {
      return Named(
          [&] { RunForward(*op_, kForm, training_, &origin_, *inputs, *outputs, resource); });
    }

    MXReturnValue Backward(std::vector<MXTensor>* inputs, std::vector<MXTensor>* gradients,
                           const OpResource& resource) override {
      return Named([&] { RunBackward(*op_, *BackwardOf(*op_), *inputs, *gradients, resource); });
    }

   private:
    const std::shared_ptr<const Operator> op_;
    const bool training_;
    const Origin origin_;
  };

  static MXReturnValue CreateState(const Dictionary& attributes, const MXContext& context,
                                   const Dimensions&, std::vector<int>, CustomStatefulOp** state) {
    return Named([&] { *state = CustomStatefulOp::create<NodeState>(&attributes, &context); });
  }

  static void Register(const std::string& prefix) {
    // A backward operator needs no placeholder. MXNet registers the name `_backward_<name>` itself
    // when it loads the forward operator.
    if (kForm == Form::kPlaceholder && TheSchema().is_backward) return;
    if (kForm == Form::kStateless && !TheSchema().can_be_layer) return;
    static const std::string name = prefix + TheSchema().name;
    CustomOp& op = Registry<CustomOp>::get()->add(name.c_str());
    op.setParseAttrs(Count).setInferType(InferTypes).setInferShape(InferShapes);
    op.setMutateInputs(ListAuxiliary);
    if ((kForm == Form::kWithNoise || kForm == Form::kEager) && TheSchema().can_be_layer) {
      op.setCreateOpState(CreateState, "cpu").setCreateOpState(CreateState, "gpu");
      return;
    }
    op.setForward(Forward, "cpu").setForward(Forward, "gpu");
    if (TheSchema().backward) {
      op.setBackward(Backward, "cpu").setBackward(Backward, "gpu");
    }
  }
};

template <Form kForm, size_t... kIndices>
void RegisterAll(const std::string& prefix, std::index_sequence<kIndices...>) {
  (Callbacks<kIndices, kForm>::Register(prefix), ...);
}

}  // namespace

void RegisterPortableOperators() {
  RegisterAll<Form::kWithNoise>("_portable_", std::make_index_sequence<kSchemas.size()>());
  RegisterAll<Form::kStateless>("_stateless_", std::make_index_sequence<kSchemas.size()>());
  RegisterSharedState();
  RegisterAll<Form::kEager>("_eager_", std::make_index_sequence<kSchemas.size()>());
}

void RegisterPlaceholders() {
  RegisterAll<Form::kPlaceholder>("", std::make_index_sequence<kSchemas.size()>());
}

}  // namespace dropblock::lib_api
