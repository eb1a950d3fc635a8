#include "ops/operator.h"

#include "ops/arguments.h"

namespace dropblock::ops {
namespace {

std::vector<const Port*> PortsOfNode(const std::vector<Port>& all, const AttributeReader& reader) {
  std::vector<const Port*> ports;
  ports.reserve(all.size());
  for (const Port& port : all) {
    if (!port.flag || reader.Flag(*port.flag)) ports.push_back(&port);
  }
  return ports;
}

}  // namespace

Signature::Signature(const Schema& of, const AttributeReader& reader)
    : schema(of),
      inputs(PortsOfNode(of.inputs, reader)),
      outputs(PortsOfNode(of.outputs, reader)),
      visible_outputs_(outputs.size()),
      settings_are_auxiliary_(reader.Flag(kAuxiliaryRate)),
      takes_any_order_(!reader.Flag(kPlainOrder) && IndicesOf(outputs, Role::kMask).empty()) {
  if (outputs.back()->role == Role::kState && !reader.Flag(kOutputState)) --visible_outputs_;
}

std::vector<uint32_t> Signature::AuxiliaryInputs() const {
  return settings_are_auxiliary_ ? IndicesOf(inputs, Role::kSetting) : std::vector<uint32_t>();
}

std::vector<std::pair<int, int>> Signature::InPlacePairs() const {
  std::vector<std::pair<int, int>> pairs;
  for (const auto& [input, output] : schema.in_place) {
    const auto from = Find(input), to = Find(output);
    if (from && to) pairs.emplace_back(from->index, to->index);
  }
  return pairs;
}

std::optional<PortIndex> Signature::Find(const char* name) const {
  for (const auto* ports : {&inputs, &outputs}) {
    for (uint32_t i = 0; i < ports->size(); ++i) {
      if (strcmp((*ports)[i]->name, name) == 0) return PortIndex{ports == &outputs, i};
    }
  }
  return {};
}

std::shared_ptr<const Operator> BackwardOf(const Operator& op) {
  return Parse(op.schema.backward(), op.BackwardAttributes());
}

std::vector<uint32_t> IndicesOf(const std::vector<const Port*>& ports, Role role) {
  std::vector<uint32_t> indices;
  for (uint32_t i = 0; i < ports.size(); ++i) {
    if (ports[i]->role == role) indices.push_back(i);
  }
  return indices;
}

}  // namespace dropblock::ops
