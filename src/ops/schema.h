// What an operator declares about itself, once. Both registrations read it, and so does Python.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ops/attributes.h"

namespace dropblock::ops {

enum class Role {
  kData,     // a tensor of cells. These are the only arrays that gradients flow through
  kShape,    // a tensor of which only the shape is read
  kMask,     // packed, or as an output beside a kData one, a tensor of 0 and 1
  kSetting,  // a few numbers, which optimizers must leave alone
  kState,    // a MaskState. It is the last output, and hidden
};

// An input or an output.
struct Port {
  const char* name;
  Role role;
  const char* description = nullptr;  // for the help, which lists no port without one
  const Argument* flag = nullptr;     // if set, a node has the port only where that is True
  int64_t size = 0;                   // of a kSetting
};

class Operator;

struct Schema {
  const char* name;
  const char* description = "";
  std::vector<Port> inputs, outputs;
  std::vector<const Argument*> arguments;  // in the order of Python's positional arguments
  std::shared_ptr<const Operator> (*create)(const Schema& schema, AttributeReader& reader);

  // An input and an output that may share memory, by name, where a node has both.
  std::vector<std::pair<const char*, const char*>> in_place;

  // The operator that makes the gradient of each kData input, in their order. It takes the gradient
  // of each kData output, and then the `saved` inputs or outputs. With none, all gradients are 0.
  const Schema& (*backward)() = nullptr;
  std::vector<const char*> saved;
  bool is_backward = false;
  // Whether this backward operator takes kHasAddend, which saves MXNet a pass over the tensor.
  bool adds_gradients = false;

  bool draws = false;         // whether it can take random numbers
  bool can_be_layer = false;  // whether a node of it can follow a record, and so has a state
  // The input that the first output equals when nothing is dropped. Only an operator that has one
  // can be stripped from a graph.
  const char* passes_through = nullptr;

  bool IsPublic() const { return name[0] != '_'; }
};

// Refuses unknown attributes and bad values.
std::shared_ptr<const Operator> Parse(const Schema& schema, const Attributes& attributes);

// For Schema::create.
template <typename Kind>
std::shared_ptr<const Operator> Create(const Schema& schema, AttributeReader& reader) {
  return std::make_shared<Kind>(schema, reader);
}

// One entry in an operator's help.
struct HelpEntry {
  std::string name, type, description;
};
std::vector<HelpEntry> HelpOf(const Schema& schema);

// For mxnet_dropblock/_runtime/schemas.py.
std::string ToJson(const Schema& schema);

}  // namespace dropblock::ops
