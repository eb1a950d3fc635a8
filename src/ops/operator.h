// An operator in plain terms. The code in src/mxnet presents one to MXNet.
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

struct Call {
  bool training;  // true with `gpu_noise`, where it may be
  // Whether the attributes hold a layer's values for this very call, and so override its record.
  bool attributes_are_current;
  bool on_gpu;
  uint32_t device;  // its number
  void* stream;
  // The key of an unseeded mask comes from these two. The first adds what MXNet's generators give
  // to `seed` or to `generators`, and so uses up random state. The second is random bits, or 0.
  std::function<void(MaskParams*)> add_randomness;
  uint64_t entropy;
  const float* gpu_noise;  // if set, it tells the mode, and adds to `entropy`. See GpuNoise
  std::function<void*(size_t bytes)> scratch;
  std::vector<Array> inputs, outputs;
  std::vector<Request> requests;
  std::vector<std::shared_ptr<void>> copies;  // own any inputs that were made for this call
  uint32_t channel_block = 1;                 // of all kData arrays. See CellOrder
  const std::shared_ptr<RecordView>* views;   // on this context, for each of Operator::Follows
};

// One of a node's inputs or outputs.
struct PortIndex {
  bool is_output;
  uint32_t index;
};

// A node's inputs and outputs, which a few of its attributes decide.
class Signature {
 public:
  Signature(const Schema& schema, const AttributeReader& reader);

  const Schema& schema;
  const std::vector<const Port*> inputs, outputs;  // those that this node has

  uint32_t VisibleOutputs() const { return visible_outputs_; }
  // The inputs that MXNet treats as auxiliary states.
  std::vector<uint32_t> AuxiliaryInputs() const;
  std::vector<std::pair<int, int>> InPlacePairs() const;
  std::optional<PortIndex> Find(const char* name) const;
  // Whether the kData arrays may come in any CellOrder.
  bool TakesAnyOrder() const { return takes_any_order_; }

 private:
  uint32_t visible_outputs_;
  bool settings_are_auxiliary_, takes_any_order_;
};

// A schema, with the attributes of one node. Errors are thrown as std::exception.
class Operator : public Signature {
 public:
  using Signature::Signature;
  virtual ~Operator() = default;

  virtual bool NeedsGenerators() const { return false; }
  virtual bool NeedsScratch() const { return false; }
  // For each of the node's masks: the record that it follows in place of some attributes, or null.
  virtual std::vector<Record*> Follows() const { return {}; }
  virtual Attributes BackwardAttributes() const { return {}; }

  // These fill in what they can, and return whether all is known.
  virtual bool InferShapes(std::vector<Shape>& in, std::vector<Shape>& out) const = 0;
  virtual bool InferTypes(std::vector<int>& in, std::vector<int>& out) const = 0;

  virtual void Run(const Call& call) const = 0;
};

std::vector<uint32_t> IndicesOf(const std::vector<const Port*>& ports, Role role);

}  // namespace dropblock::ops
