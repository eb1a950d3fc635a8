// A schema is the one place where an operator declares its inputs, outputs and arguments. Both
// registrations in src/mxnet read it, and so does Python.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ops/attributes.h"

namespace dropblock::ops {

enum class Role {
  kData,     // a data tensor; gradients flow through these arrays only
  kShape,    // a tensor of which only the shape is read
  kMask,     // a packed mask, or a tensor of 0 and 1 if it is an output beside a kData output
  kSetting,  // a few numbers, which optimizers must leave alone
  kState,    // a MaskState; as an output it comes last, and is hidden
};

// An input or an output.
struct Port {
  const char* name;
  Role role;
  const char* description = nullptr;  // the help text; the help omits a port without it
  const Argument* flag = nullptr;     // if set, a node has the port only if this argument is True
  int64_t size = 0;                   // the number of elements in a kSetting
};

class Operator;

struct Schema {
  const char* name;
  const char* description = "";
  std::vector<Port> inputs, outputs;
  std::vector<const Argument*> arguments;  // in the order of Python's positional arguments
  std::shared_ptr<const Operator> (*create)(const Schema& schema, AttributeReader& reader);

  // The names of pairs of an input and an output that may share memory, if a node has both.
  std::vector<std::pair<const char*, const char*>> in_place;

  // Returns the schema of the backward operator, which outputs the gradient of each kData input, in
  // order. That operator takes the gradient of each kData output, and then the inputs or outputs
  // named in `saved`. If `backward` is null, all gradients are 0.
  const Schema& (*backward)() = nullptr;
  std::vector<const char*> saved;
  bool is_backward = false;
  // Whether this backward operator takes kHasAddend, which saves MXNet a pass over the tensor.
  bool adds_gradients = false;

  // Whether the operator can take random numbers.
  bool draws = false;
  // Whether a node of this operator can follow a record (see records.h). Such an operator is
  // registered with MXNet as stateful.
  bool can_be_layer = false;
  // The name of the input that the first output equals when nothing is dropped. Only an operator
  // that has such an input can be stripped from a graph.
  const char* passes_through = nullptr;

  bool IsPublic() const { return name[0] != '_'; }
};

// Returns the operator for a node with these attributes. Refuses bad values, and for a public
// operator also unknown attributes.
std::shared_ptr<const Operator> Parse(const Schema& schema, const Attributes& attributes);

// Creates an operator of the class `Kind`. A schema stores this function in Schema::create.
template <typename Kind>
std::shared_ptr<const Operator> Create(const Schema& schema, AttributeReader& reader) {
  return std::make_shared<Kind>(schema, reader);
}

// One entry in an operator's help.
struct HelpEntry {
  std::string name, type, description;
};
std::vector<HelpEntry> HelpOf(const Schema& schema);

// Returns the schema as the JSON that mxnet_dropblock/_runtime/schemas.py reads.
std::string ToJson(const Schema& schema);

}  // namespace dropblock::ops
