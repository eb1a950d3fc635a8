// An operator in plain terms. wheel.cc presents one to MXNet.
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

struct Array {
  void* data;
  Sizes sizes;
  int type;
};

struct Call {
  bool training;
  bool on_gpu;
  void* stream;
  std::vector<void*> generators;  // one state from each of the device's generators
  std::function<void*(size_t bytes)> scratch;
  std::vector<Array> inputs, outputs;
  std::vector<Request> requests;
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
  virtual bool NeedsGenerators() const { return false; }
  virtual bool NeedsScratch() const { return false; }

  // These fill in what they can, and return whether all is known.
  virtual bool InferShapes(std::vector<Shape>& inputs, std::vector<Shape>& outputs) const = 0;
  virtual bool InferTypes(std::vector<int>& inputs, std::vector<int>& outputs) const = 0;

  // The first output may share the first input's memory.
  virtual void Run(const Call& call) const = 0;

  virtual Attributes BackwardAttributes() const { return {}; }
};

struct Argument {
  const char *name, *type, *description;
};

struct Definition {
  const char* name;
  const char* alias;  // may be null
  const char* description;
  std::vector<Argument> arguments;  // in the order of Python's positional arguments
  std::shared_ptr<const Operator> (*parse)(const Attributes& attributes);
  // Maps the first output's gradient and the last output to the first input's gradient.
  const Definition* backward;
};

}  // namespace dropblock::plugin
