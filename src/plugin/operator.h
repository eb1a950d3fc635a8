// An operator in plain terms. registry.cc or portable.cc presents one to MXNet.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plugin/attributes.h"

namespace dropblock::plugin {

using Sizes = std::vector<int64_t>;  // -1 for a size that is not known yet
using Shape = std::optional<Sizes>;  // empty while the rank is not known
constexpr int kUnknownType = -1;

enum class Request { kNothing, kWrite, kWriteInPlace, kAdd };  // numbered as in MXNet

class Record;
class RecordView;

struct Array {
  void* data;
  Sizes sizes;
  int type;
};

struct Call {
  bool training;
  bool on_gpu;
  uint32_t device;  // its number
  void* stream;
  std::vector<void*> generators;  // one state from each of the device's generators
  uint64_t entropy;               // or random bits, where the generators are out of reach
  std::function<void*(size_t bytes)> scratch;
  std::vector<Array> inputs, outputs;
  std::vector<Request> requests;
  RecordView* view;  // of the operator's record on this context, if it has one
};

// An operator with its attributes parsed. Errors are thrown as std::exception.
class Operator {
 public:
  virtual ~Operator() = default;

  virtual std::vector<std::string> Inputs() const = 0;
  virtual std::vector<std::string> Outputs() const = 0;
  // Whether the inputs after the first are auxiliary states, which optimizers leave alone.
  virtual bool HasAuxiliaryInputs() const { return false; }
  virtual uint32_t HiddenOutputs() const { return 0; }
  // Whether the first output may share the first input's memory.
  virtual bool WorksInPlace() const { return true; }
  virtual bool NeedsGenerators() const { return false; }
  virtual bool NeedsScratch() const { return false; }
  // What the node follows, in place of some of its attributes.
  virtual Record* Follows() const { return nullptr; }

  // These fill in what they can, and return whether all is known.
  virtual bool InferShapes(std::vector<Shape>& inputs, std::vector<Shape>& outputs) const = 0;
  virtual bool InferTypes(std::vector<int>& inputs, std::vector<int>& outputs) const = 0;

  virtual void Run(const Call& call) const = 0;

  virtual Attributes BackwardAttributes() const { return {}; }
};

struct Argument {
  const char *name, *type, *description;
};

enum class Gradient {
  kNone,       // the backward operator itself
  kZero,       // the outputs do not depend on the inputs' values
  kFromState,  // the backward operator makes the first input's from the first output's and the last
               // output; the other inputs have none
};

struct Definition {
  const char* name;
  const char* description;
  std::vector<Argument> arguments;  // in the order of Python's positional arguments
  std::shared_ptr<const Operator> (*parse)(const Attributes& attributes);
  Gradient gradient;
  bool is_stateful = false;  // as it must be, to follow a record
};

template <typename Kind>
std::shared_ptr<const Operator> Parse(const Attributes& attributes) {
  AttributeReader reader(attributes);
  return std::make_shared<Kind>(reader);
}

}  // namespace dropblock::plugin
