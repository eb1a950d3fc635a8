#include "mxnet/native/gradients.h"

#include <algorithm>
#include <cstdlib>

#include "mxnet/native/wheel_check.h"
#include "ops/arguments.h"
#include "ops/inference.h"

namespace dropblock::native {
namespace {

using namespace ops;
using namespace wheel;

// Refuses a mirrored node. An executor that mirrors a node runs a copy of it, named
// `<name>_mirror`, for the backward pass, and that copy would draw another mask.
void RefuseMirroring(const NodeAttrs& attrs) {
  const std::string suffix = "_mirror";
  if (attrs.name.size() < suffix.size() ||
      attrs.name.compare(attrs.name.size() - suffix.size(), suffix.size(), suffix) != 0) {
    return;
  }
  const char* setting = getenv("MXNET_BACKWARD_DO_MIRROR");
  if (!setting || !atoi(setting)) return;  // the user chose a name that ends in "_mirror"
  Refuse("MXNET_BACKWARD_DO_MIRROR=" + std::string(setting) + " would run " +
         attrs.name.substr(0, attrs.name.size() - suffix.size()) +
         " again for backward, with another mask and so a wrong gradient. Turn it off");
}

// Whether other operators may add to this input's gradient in place. If a tensor has many
// consumers, a static graph lets each of them add to the first consumer's gradient. If that
// gradient is in a oneDNN layout, most built-in operators lose the sum so far. Each consumer holds
// a pointer to the tensor's node, so the node's use count is at least the number of consumers.
bool MayBeAddedTo(const NodeEntry& input) {
  static const int many = CountFromEnvironment("MXNET_EXEC_INPLACE_GRAD_SUM_CAP", 8);
  return input.node.use_count() >= many;
}

// Whether the node adds exactly two inputs. MXNet makes such a node for the gradient of a tensor
// with two consumers.
bool IsSumOfTwo(const Node* node) {
  return node && node->attrs.op && node->attrs.op->name == "add_n" && node->inputs.size() == 2;
}

std::shared_ptr<Node> MakeBackward(const Operator& op, const std::shared_ptr<Node>& forward,
                                   const std::vector<NodeEntry>& output_gradients) {
  const NodeAttrs& attrs = forward->attrs;
  const Schema& schema = op.schema.backward();
  Attributes attributes = op.BackwardAttributes();
  for (const auto* item = attrs.dict.first; item; item = item->next) {
    if (item->key.rfind("__", 0) == 0) attributes.emplace_back(item->key, item->value);
  }
  const auto data = IndicesOf(op.inputs, Role::kData);
  if (std::any_of(data.begin(), data.end(),
                  [&](uint32_t i) { return MayBeAddedTo(forward->inputs[i]); })) {
    attributes.emplace_back(kPlainOrder.name, "True");
  }

  std::vector<NodeEntry> inputs;
  for (uint32_t i : IndicesOf(op.outputs, Role::kData)) inputs.push_back(output_gradients[i]);
  for (const char* name : op.schema.saved) {
    const auto [is_output, index] = *op.Find(name);
    inputs.push_back(is_output ? NodeEntry{forward, index, 0} : forward->inputs[index]);
  }
  if (const auto sum = inputs[0].node; schema.adds_gradients && IsSumOfTwo(sum.get())) {
    attributes.emplace_back(kHasAddend.name, "True");
    inputs[0] = sum->inputs[0];
    inputs.push_back(sum->inputs[1]);
  }

  const auto backward = CreateNode(Mxnet(), schema.name, attributes);
  backward->attrs.name = attrs.name + "_backward";
  backward->inputs = std::move(inputs);
  // MXNet finds the gradients' shapes and types through this link to the forward node.
  backward->control_deps = {forward};
  return backward;
}

// Returns the gradient entry for an input that no gradient flows to.
NodeEntry MakeZeroGradient(const Operator& op, const Node& forward, uint32_t input) {
  const auto auxiliary = op.AuxiliaryInputs();
  const bool is_auxiliary = std::count(auxiliary.begin(), auxiliary.end(), input);
  const auto zeros = CreateNode(Mxnet(), is_auxiliary ? "_NoGradient" : "zeros_like", {});
  zeros->attrs.name = forward.attrs.name + "_backward" + std::to_string(input);
  if (!is_auxiliary) zeros->inputs = {forward.inputs[input]};
  return {zeros, 0, 0};
}

}  // namespace

std::vector<NodeEntry> GradientsOf(const Operator& op, const std::shared_ptr<Node>& forward,
                                   const std::vector<NodeEntry>& output_gradients) {
  RefuseMirroring(forward->attrs);
  RequireInputCount(op.inputs.size(), forward->inputs.size());
  const auto backward = op.schema.backward ? MakeBackward(op, forward, output_gradients) : nullptr;
  std::vector<NodeEntry> gradients;
  for (uint32_t i = 0, made = 0; i < op.inputs.size(); ++i) {
    const bool flows = backward && op.inputs[i]->role == Role::kData;
    gradients.push_back(flows ? NodeEntry{backward, made++, 0} : MakeZeroGradient(op, *forward, i));
  }
  return gradients;
}

}  // namespace dropblock::native
