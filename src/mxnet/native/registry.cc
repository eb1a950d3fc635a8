#include "mxnet/native/registry.h"

#include "mxnet/native/calls.h"
#include "mxnet/native/engine_queue.h"
#include "mxnet/native/gradients.h"
#include "mxnet/native/wheel_check.h"
#include "ops/calls.h"
#include "ops/inference.h"

namespace dropblock::native {
namespace {

using namespace ops;
using namespace wheel;

// A node keeps its parsed operator, so that a cached graph never parses the attributes again.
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
  // This turns force_mirroring off, as MXNet does for Dropout. A mirrored node runs again for the
  // backward pass, and would draw another mask.
  for (auto* item = attrs->dict.first; item && SchemaOf(self).draws; item = item->next) {
    if (item->key == "__force_mirroring__") item->value = "False";
  }
  if (attrs->parsed.type) attrs->parsed.type->destroy(attrs->parsed.storage);
  new (attrs->parsed.storage) Parsed(std::move(parsed));
  attrs->parsed.type = &kParsedType;
}

// Returns the node's parsed operator, or parses it now. MXNet asks some questions about a node that
// it has loaded but not yet parsed.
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

// An operator that needs a generator requests all of the device's generators. MXNet hands them out
// in turn, to inference calls too. Taking all of them makes the mask independent of which generator
// is next, and leaves the same generator next for other operators.
std::vector<ResourceType> ListResources(const Function& self, const NodeAttrs& attrs, int device,
                                        DispatchMode) {
  static const int on_cpu = CountFromEnvironment("MXNET_CPU_PARALLEL_RAND_COPY", 1);
  static const int on_gpu = CountFromEnvironment("MXNET_GPU_PARALLEL_RAND_COPY", 4);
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
bool InferStorage(const Function&, const NodeAttrs&, int device, DispatchMode* mode,
                  std::vector<int>* inputs, std::vector<int>* outputs) {
  bool dense = true;
  for (std::vector<int>* types : {inputs, outputs}) {
    for (int& type : *types) {
      if (type == kUnknownStorage) type = kDenseStorage;
      dense = dense && type == kDenseStorage;
    }
  }
  const bool has_onednn = device != kGpu && Mxnet().onednn.make_plain;
  *mode = !dense ? kFComputeFallback : has_onednn ? kFComputeEx : kFCompute;
  return true;
}

template <typename Theirs>
void Compute(const Function& self, const NodeAttrs& attrs, const OpContext& context,
             const std::vector<Theirs>& inputs, const std::vector<Request>& requests,
             const std::vector<Theirs>& outputs) {
  const Parsed op = OperatorOf(self, attrs);
  op->Run(CallOf(*op, context, inputs, requests, outputs));
}

// The state that MXNet keeps for a stateful node. Each call writes the state's engine variable,
// which is the variable of its queue, so the engine orders the call among the record's changes.
// MXNet makes a new state for each call, except that a node of a static graph or of an executor
// keeps one state.
struct NodeState : OpState {
  Parsed op;
  std::vector<std::shared_ptr<RecordView>> views;
  std::shared_ptr<CallQueue> queue;
  uint64_t salt = ThisThread().salt;  // the salt of the thread whose generators the node uses
};

std::shared_ptr<OpState> CreateState(const Function& self, const NodeAttrs& attrs, Context context,
                                     const std::vector<TShape>&, const std::vector<int>&) {
  const auto state = std::make_shared<NodeState>();
  state->op = OperatorOf(self, attrs);
  state->queue = EngineQueue::OfThisThread(context);
  state->views =
      ViewsFor(*state->op, KeyOf(context.device_type == kGpu, context.device_id), state->queue);
  state->variable = static_cast<const EngineQueue&>(*state->queue).Variable();
  return state;
}

template <typename Theirs>
void ComputeWithState(const Function&, const std::shared_ptr<OpState>& theirs,
                      const OpContext& context, const std::vector<Theirs>& inputs,
                      const std::vector<Request>& requests, const std::vector<Theirs>& outputs) {
  const auto& state = static_cast<const NodeState&>(*theirs);
  Call call = CallOf(*state.op, context, inputs, requests, outputs);
  call.views = state.views.data();
  call.entropy = state.salt;
  state.op->Run(call);
}

std::vector<NodeEntry> MakeGradient(const Function& self, const std::shared_ptr<Node>& forward,
                                    const std::vector<NodeEntry>& output_gradients) {
  return GradientsOf(*OperatorOf(self, forward->attrs), forward, output_gradients);
}

}  // namespace

void CompleteRegistration(const Schema& schema) {
  const Api& api = Mxnet();
  Op* op;
  if (api.get_op(schema.name, &op)) Refuse(schema.name + std::string(" is not registered"));

  // MXNet replaces an operator's attribute only if the new value has a higher priority. lib_api
  // registers with priority 10, and with 11 on a reload.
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
  // Without this flag, MXNet would convert the inputs from oneDNN's layouts before each call.
  api.set_flag(op, "TIsMKLDNN", true, priority);
  if (schema.can_be_layer) {
    // This removes lib_api's stateless function, which MXNet would prefer to the stateful
    // functions.
    api.set_compute_arrays(op, "FComputeEx<cpu>", Function::Empty(), priority);
    set(api.set_create_state, "FCreateOpState", CreateState);
    set(api.set_stateful_compute, "FStatefulCompute<cpu>", kNamed<ComputeWithState<TBlob>>);
    set(api.set_stateful_compute, "FStatefulCompute<gpu>", kNamed<ComputeWithState<TBlob>>);
    set(api.set_stateful_compute_arrays, "FStatefulComputeEx<cpu>",
        kNamed<ComputeWithState<NDArray>>);
  } else {
    set(api.set_compute, "FCompute<cpu>", kNamed<Compute<TBlob>>);
    set(api.set_compute, "FCompute<gpu>", kNamed<Compute<TBlob>>);
    set(api.set_compute_arrays, "FComputeEx<cpu>", kNamed<Compute<NDArray>>);
  }

  // MXNet generates the Python functions and their help from the description and the arguments.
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
