#include "mxnet/native/registry.h"

#include <algorithm>
#include <cstdlib>

#include "mxnet/generators.h"
#include "mxnet/native/engine_queue.h"
#include "mxnet/native/wheel_check.h"
#include "ops/inference.h"

namespace dropblock::native {
namespace {

using namespace ops;
using namespace wheel;

// A node keeps its parsed operator, so that a cached graph never reads the text again.
using Parsed = std::shared_ptr<const Operator>;
const Any::Type kParsedType{[](void* storage) { static_cast<Parsed*>(storage)->~Parsed(); },
                            [](void* storage, const void* from) {
                              new (storage) Parsed(*static_cast<const Parsed*>(from));
                            },
                            &typeid(Parsed)};

const Schema& SchemaOf(const Function& self) { return *static_cast<const Schema*>(self.context); }

// Puts the operator's name before any error of a callback.
template <auto kCallback>
struct Named;

template <typename Result, typename... Arguments,
          Result (*kCallback)(const Function&, Arguments...)>
struct Named<kCallback> {
  static Result Callback(const Function& self, Arguments... arguments) try {
    return kCallback(self, arguments...);
  } catch (const std::exception& error) {
    Refuse(SchemaOf(self).name + (": " + std::string(error.what())));
  }
};

template <auto kCallback>
constexpr auto kNamed = Named<kCallback>::Callback;

Parsed ParseNode(const Function& self, const NodeAttrs& attrs) {
  Attributes attributes;
  attributes.reserve(attrs.dict.size);
  for (const auto* item = attrs.dict.first; item; item = item->next) {
    attributes.emplace_back(item->key, item->value);
  }
  return Parse(SchemaOf(self), attributes);
}

void ParseAttrs(const Function& self, NodeAttrs* attrs) {
  Parsed parsed = ParseNode(self, *attrs);
  if (attrs->parsed.type) attrs->parsed.type->destroy(attrs->parsed.storage);
  new (attrs->parsed.storage) Parsed(std::move(parsed));
  attrs->parsed.type = &kParsedType;
}

// MXNet asks some questions of a node that it has loaded but not yet parsed.
Parsed OperatorOf(const Function& self, const NodeAttrs& attrs) {
  if (attrs.parsed.type != &kParsedType) return ParseNode(self, attrs);
  return *static_cast<const Parsed*>(static_cast<const void*>(attrs.parsed.storage));
}

std::vector<std::string> NamesOf(const std::vector<const Port*>& ports) {
  std::vector<std::string> names;
  for (const Port* port : ports) names.push_back(port->name);
  return names;
}

std::vector<std::string> ListInputs(const Function& self, const NodeAttrs& attrs) {
  return NamesOf(OperatorOf(self, attrs)->inputs);
}

std::vector<std::string> ListOutputs(const Function& self, const NodeAttrs& attrs) {
  return NamesOf(OperatorOf(self, attrs)->outputs);
}

uint32_t CountInputs(const Function& self, const NodeAttrs& attrs) {
  return OperatorOf(self, attrs)->inputs.size();
}

uint32_t CountOutputs(const Function& self, const NodeAttrs& attrs) {
  return OperatorOf(self, attrs)->outputs.size();
}

uint32_t CountVisibleOutputs(const Function& self, const NodeAttrs& attrs) {
  return OperatorOf(self, attrs)->VisibleOutputs();
}

std::vector<uint32_t> ListAuxiliaryInputs(const Function& self, const NodeAttrs& attrs) {
  return OperatorOf(self, attrs)->AuxiliaryInputs();
}

std::vector<std::pair<int, int>> ListInPlacePairs(const Function& self, const NodeAttrs& attrs) {
  return OperatorOf(self, attrs)->InPlacePairs();
}

int CopiesFromEnvironment(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text && *text ? std::max(atoi(text), 1) : otherwise;
}

// MXNet hands out a device's generators in turn, to inference calls too. Taking all of them makes
// the mask independent of whose turn it is, and leaves the turn where it was.
std::vector<ResourceType> ListResources(const Function& self, const NodeAttrs& attrs, int device,
                                        DispatchMode) {
  static const int on_cpu = CopiesFromEnvironment("MXNET_CPU_PARALLEL_RAND_COPY", 1);
  static const int on_gpu = CopiesFromEnvironment("MXNET_GPU_PARALLEL_RAND_COPY", 4);
  const Parsed op = OperatorOf(self, attrs);
  std::vector resources(!op->NeedsGenerators() ? 0
                        : device == kGpu       ? on_gpu
                                               : on_cpu,
                        kParallelRandom);
  if (op->NeedsScratch()) resources.push_back(kTempSpace);
  return resources;
}

bool InferShapes(const Function& self, const NodeAttrs& attrs, std::vector<TShape>* inputs,
                 std::vector<TShape>* outputs) {
  const auto read = [](const std::vector<TShape>& theirs) {
    std::vector<Shape> ours(theirs.size());
    for (size_t i = 0; i < ours.size(); ++i) {
      if (theirs[i].ndim >= 0) ours[i].emplace(theirs[i].begin(), theirs[i].end());
    }
    return ours;
  };
  const auto write = [](const std::vector<Shape>& ours, std::vector<TShape>& theirs) {
    for (size_t i = 0; i < ours.size(); ++i) {
      if (ours[i]) theirs[i].Assign(*ours[i]);
    }
  };
  const Parsed op = OperatorOf(self, attrs);
  RequireInputCount(op->inputs.size(), inputs->size());
  std::vector<Shape> in = read(*inputs), out = read(*outputs);
  const bool known = op->InferShapes(in, out);
  write(in, *inputs);
  write(out, *outputs);
  return known;
}

bool InferTypes(const Function& self, const NodeAttrs& attrs, std::vector<int>* inputs,
                std::vector<int>* outputs) {
  const Parsed op = OperatorOf(self, attrs);
  RequireInputCount(op->inputs.size(), inputs->size());
  return op->InferTypes(*inputs, *outputs);
}

// Sparse arrays take MXNet's usual fallback through dense copies.
bool InferStorage(const Function& self, const NodeAttrs&, int device, DispatchMode* mode,
                  std::vector<int>* inputs, std::vector<int>* outputs) {
  bool dense = true;
  for (std::vector<int>* types : {inputs, outputs}) {
    for (int& type : *types) {
      if (type == kUnknownStorage) type = kDenseStorage;
      dense = dense && type == kDenseStorage;
    }
  }
  // See CallOf.
  const bool may_add_to_onednn =
      SchemaOf(self).is_backward && device != kGpu && Mxnet().leave_onednn_layout;
  *mode = !dense ? kFComputeFallback : may_add_to_onednn ? kFComputeEx : kFCompute;
  return true;
}

Array ArrayOf(const TBlob& blob) {
  return {blob.data, Sizes(blob.shape.begin(), blob.shape.end()), blob.type};
}

Array ArrayOf(const NDArray& array) {
  Mxnet().allocate(&array);
  Mxnet().set_blob(&array);
  return ArrayOf(array.blob);
}

template <typename Theirs>
Call CallOf(const OpContext& context, const std::vector<Theirs>& inputs,
            const std::vector<Request>& requests, const std::vector<Theirs>& outputs) {
  // A gradient may be added to one that a convolution left in oneDNN's layout. To hand that over as
  // a TBlob, a static graph would swap it for an unfilled buffer, and so lose the sum so far. So
  // backward operators on the CPU take NDArrays, and reorder their outputs themselves.
  if constexpr (std::is_same_v<Theirs, NDArray>) {
    for (const NDArray& output : outputs) Mxnet().leave_onednn_layout(output.chunk.get());
  }
  const auto read = [](const std::vector<Theirs>& theirs) {
    std::vector<Array> ours;
    ours.reserve(theirs.size());
    for (const Theirs& each : theirs) ours.push_back(ArrayOf(each));
    return ours;
  };
  Call call{};
  call.training = context.is_train;
  call.on_gpu = context.run.context.device_type == kGpu;
  call.device = context.run.context.device_id;
  call.stream = call.on_gpu ? *context.run.stream : nullptr;
  call.inputs = read(inputs);
  call.outputs = read(outputs);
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

template <typename Theirs>
void Compute(const Function& self, const NodeAttrs& attrs, const OpContext& context,
             const std::vector<Theirs>& inputs, const std::vector<Request>& requests,
             const std::vector<Theirs>& outputs) {
  OperatorOf(self, attrs)->Run(CallOf(context, inputs, requests, outputs));
}

// Each call writes its state's engine variable, which puts it into the order of the record's
// changes. MXNet makes a state for each call, or just one for a node of a static graph or an
// executor.
struct NodeState : OpState {
  Parsed op;
  std::shared_ptr<RecordView> view;
  std::shared_ptr<CallQueue> queue;
};

std::shared_ptr<OpState> CreateState(const Function& self, const NodeAttrs& attrs, Context context,
                                     const std::vector<TShape>&, const std::vector<int>&) {
  const auto state = std::make_shared<NodeState>();
  state->op = OperatorOf(self, attrs);
  state->queue = EngineQueue::OfThisThread(context);
  if (Record* record = state->op->Follows()) {
    state->view =
        record->ViewOn(KeyOf(context.device_type == kGpu, context.device_id), state->queue);
    state->queue = state->view->Queue();
  }
  state->variable = static_cast<const EngineQueue&>(*state->queue).Variable();
  return state;
}

void ComputeWithState(const Function&, const std::shared_ptr<OpState>& theirs,
                      const OpContext& context, const std::vector<TBlob>& inputs,
                      const std::vector<Request>& requests, const std::vector<TBlob>& outputs) {
  const auto& state = static_cast<const NodeState&>(*theirs);
  Call call = CallOf(context, inputs, requests, outputs);
  call.view = state.view.get();
  state.op->Run(call);
}

// An executor that mirrors a node runs it again for backward, and so would draw another mask.
void RefuseMirroring(const NodeAttrs& attrs) {
  const std::string suffix = "_mirror";
  if (attrs.name.size() < suffix.size() ||
      attrs.name.compare(attrs.name.size() - suffix.size(), suffix.size(), suffix) != 0) {
    return;
  }
  const char* setting = getenv("MXNET_BACKWARD_DO_MIRROR");
  std::string cause =
      setting && atoi(setting) ? "MXNET_BACKWARD_DO_MIRROR=" + std::string(setting) : "";
  for (const auto* item = attrs.dict.first; item; item = item->next) {
    if (item->key == "__force_mirroring__") cause = "force_mirroring=" + item->value;
  }
  if (cause.empty()) return;  // the user named the node so
  Refuse(cause + " would run " + attrs.name.substr(0, attrs.name.size() - suffix.size()) +
         " again for backward, with another mask and so a wrong gradient. Turn it off");
}

std::shared_ptr<Node> MakeBackward(const Operator& op, const std::shared_ptr<Node>& forward,
                                   const std::vector<NodeEntry>& output_gradients) {
  const NodeAttrs& attrs = forward->attrs;
  Attributes attributes = op.BackwardAttributes();
  for (const auto* item = attrs.dict.first; item; item = item->next) {
    if (item->key.rfind("__", 0) == 0) attributes.emplace_back(item->key, item->value);
  }
  const auto backward = CreateNode(Mxnet(), op.schema.backward().name, attributes);
  backward->attrs.name = attrs.name + "_backward";
  for (uint32_t i : IndicesOf(op.outputs, Role::kData))
    backward->inputs.push_back(output_gradients[i]);
  for (const char* name : op.schema.saved) {
    const auto [is_output, index] = op.Find(name);
    backward->inputs.push_back(is_output ? NodeEntry{forward, index, 0} : forward->inputs[index]);
  }
  backward->control_deps = {forward};  // MXNet finds the gradients' shapes and types through this
  return backward;
}

// For an input that no gradient flows to.
NodeEntry MakeZeroGradient(const Operator& op, const Node& forward, uint32_t input) {
  const auto auxiliary = op.AuxiliaryInputs();
  const bool is_auxiliary = std::count(auxiliary.begin(), auxiliary.end(), input);
  const auto zeros = CreateNode(Mxnet(), is_auxiliary ? "_NoGradient" : "zeros_like", {});
  zeros->attrs.name = forward.attrs.name + "_backward" + std::to_string(input);
  if (!is_auxiliary) zeros->inputs = {forward.inputs[input]};
  return {zeros, 0, 0};
}

std::vector<NodeEntry> MakeGradient(const Function& self, const std::shared_ptr<Node>& forward,
                                    const std::vector<NodeEntry>& output_gradients) {
  const Parsed op = OperatorOf(self, forward->attrs);
  RefuseMirroring(forward->attrs);
  RequireInputCount(op->inputs.size(), forward->inputs.size());
  const auto backward =
      op->schema.backward ? MakeBackward(*op, forward, output_gradients) : nullptr;
  std::vector<NodeEntry> gradients;
  for (uint32_t i = 0, made = 0; i < op->inputs.size(); ++i) {
    const bool flows = backward && op->inputs[i]->role == Role::kData;
    gradients.push_back(flows ? NodeEntry{backward, made++, 0}
                              : MakeZeroGradient(*op, *forward, i));
  }
  return gradients;
}

}  // namespace

void CompleteRegistration(const Schema& schema) {
  const Api& api = Mxnet();
  Op* op;
  if (api.get_op(schema.name, &op)) Refuse(schema.name + std::string(" is not registered"));

  // An attribute is replaced only from a higher priority. lib_api uses 10, and 11 on a reload.
  static int priority = 11;
  ++priority;
  const auto set = [&](Api::SetAttr setter, const char* name, auto function) {
    setter(op, name, Function(function, &schema), priority);
  };
  // This leaks the three closures that lib_api put here: only the code that made them can destroy
  // them.
  op->attr_parser = Function(kNamed<ParseAttrs>, &schema);
  op->get_num_inputs = Function(kNamed<CountInputs>, &schema);
  op->get_num_outputs = Function(kNamed<CountOutputs>, &schema);
  set(api.set_count, "FNumVisibleOutputs", CountVisibleOutputs);
  set(api.set_names, "FListInputNames", ListInputs);
  set(api.set_names, "FListOutputNames", ListOutputs);
  set(api.set_pairs, "FInplaceOption", ListInPlacePairs);
  set(api.set_resources, "FResourceRequestEx", ListResources);
  set(api.set_infer_shape, "FInferShape", kNamed<InferShapes>);
  set(api.set_infer_type, "FInferType", kNamed<InferTypes>);
  set(api.set_infer_storage, "FInferStorageType", InferStorage);
  if (schema.can_be_layer) {
    set(api.set_create_state, "FCreateOpState", CreateState);
    set(api.set_stateful_compute, "FStatefulCompute<cpu>", kNamed<ComputeWithState>);
    set(api.set_stateful_compute, "FStatefulCompute<gpu>", kNamed<ComputeWithState>);
  } else {
    set(api.set_compute, "FCompute<cpu>", kNamed<Compute<TBlob>>);
    set(api.set_compute, "FCompute<gpu>", kNamed<Compute<TBlob>>);
    set(api.set_compute_arrays, "FComputeEx<cpu>", kNamed<Compute<NDArray>>);
  }

  // MXNet generates the Python functions and their help from these.
  op->description = schema.description;
  op->arguments.clear();
  for (const auto& [name, type, description] : HelpOf(schema)) {
    op->arguments.push_back({name, type, type, description});
  }

  if (schema.is_backward) return;
  set(api.set_indices, "FMutateInputs", ListAuxiliaryInputs);
  set(api.set_gradient, "FGradient", kNamed<MakeGradient>);
}

}  // namespace dropblock::native
