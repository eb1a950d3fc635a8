// The interface of an operator, in types that do not depend on MXNet. The code in src/mxnet
// presents such an operator to MXNet.
#pragma once

#include <functional>
#include <optional>

#include "core/mask/params.h"
#include "ops/schema.h"

namespace dropblock::ops {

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

// Everything that an operator needs for one run.
struct Call {
  // Whether the call is in training mode. With `gpu_noise` the host cannot know the mode, so this
  // is true, and the kernel decides.
  bool training;
  // Whether the attributes hold a layer's values for this very call, and so override the layer's
  // record (see records.h).
  bool attributes_are_current;
  bool on_gpu;
  uint32_t device;  // the device's number
  void* stream;
  // The key of an unseeded mask comes from these two members. `add_randomness` adds MXNet's
  // generators to the MaskParams, through `seed` on a CPU or `generators` on a GPU, and so uses up
  // random state. `entropy` is the thread's salt (see ThreadIdentity) plus any noise bits that the
  // host could read. It may be 0.
  std::function<void(MaskParams*)> add_randomness;
  uint64_t entropy;
  // The portable path's noise input, if the call is on a GPU, and otherwise null. The kernel reads
  // the mode and more random bits from it. See GpuNoise.
  const float* gpu_noise;
  std::function<void*(size_t bytes)> scratch;
  std::vector<Array> inputs, outputs;
  std::vector<Request> requests;
  std::vector<std::shared_ptr<void>> copies;  // keeps alive any copies of inputs made for this call
  uint32_t channel_block = 1;                 // the order of all kData arrays; see CellOrder
  // This context's view of each record that Operator::Follows returns, or null if the node keeps no
  // views.
  const std::shared_ptr<RecordView>* views;
};

// One of a node's inputs or outputs.
struct PortIndex {
  bool is_output;
  uint32_t index;
};

// The inputs and outputs that one node has. A few of the node's attributes decide which they are.
class Signature {
 public:
  Signature(const Schema& schema, const AttributeReader& reader);

  const Schema& schema;
  const std::vector<const Port*> inputs, outputs;  // the schema's ports that this node has

  uint32_t VisibleOutputs() const { return visible_outputs_; }
  // Returns the indices of the inputs that MXNet treats as auxiliary states.
  std::vector<uint32_t> AuxiliaryInputs() const;
  std::vector<std::pair<int, int>> InPlacePairs() const;
  std::optional<PortIndex> Find(const char* name) const;
  // Whether the kData arrays may come in any CellOrder.
  bool TakesAnyOrder() const { return takes_any_order_; }

 private:
  uint32_t visible_outputs_;
  bool settings_are_auxiliary_, takes_any_order_;
};

// One node's operator: a schema together with that node's parsed attributes. Its methods throw
// errors as std::exception.
class Operator : public Signature {
 public:
  using Signature::Signature;
  virtual ~Operator() = default;

  virtual bool NeedsGenerators() const { return false; }
  virtual bool NeedsScratch() const { return false; }
  // Returns an entry for each of the node's masks: the record that supplies the mask's changeable
  // values in place of the node's attributes, or null if there is no such record.
  virtual std::vector<Record*> Follows() const { return {}; }
  virtual Attributes BackwardAttributes() const { return {}; }

  // These fill in the shapes or types that they can infer, and return whether all of them are
  // known.
  virtual bool InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const = 0;
  virtual bool InferTypes(std::vector<int>& in, std::vector<int>& out) const = 0;

  virtual void Run(const Call& call) const = 0;
};

// Returns the backward operator of an operator that has one.
std::shared_ptr<const Operator> BackwardOf(const Operator& op);

std::vector<uint32_t> IndicesOf(const std::vector<const Port*>& ports, Role role);

}  // namespace dropblock::ops
