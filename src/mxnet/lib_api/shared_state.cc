#include "mxnet/lib_api/shared_state.h"

#include <mxnet/lib_api.h>

#include <algorithm>
#include <mutex>

#include "mxnet/lib_api/packed_nodes.h"
#include "mxnet/lib_api/types.h"
#include "ops/calls.h"

namespace dropblock::lib_api {
namespace {

using namespace mxnet::ext;
using namespace ops;

// An output that has been written, and that some of its readers have yet to read.
struct Unread {
  std::shared_ptr<const Origin> origin;
  size_t readers;
};

// These are never destroyed, because MXNet's threads may use them while the process ends.
auto& mutex = *new std::mutex;
auto& unread = *new std::unordered_map<const void*, Unread>;

class SharedState : public CustomStatefulOp {
 public:
  SharedState(const Dictionary* attributes, const MXContext* context)
      : on_gpu_(context->dev_type == "gpu") {
    std::vector<Record*> records;
    for (const std::string& line : Split(attributes->at("readers"), '\n')) {
      const auto texts = Split(line, '|');
      readers_.push_back(texts.size());
      for (const std::string& text : texts) {
        held_->nodes.push_back(Unpack(text));
        for (Record* record : held_->nodes.back()->forward->Follows()) records.push_back(record);
      }
    }
    held_->origin.emplace(records, on_gpu_, context->dev_id, Wait::kForNotedCalls);
  }

  MXReturnValue Forward(std::vector<MXTensor>* inputs, std::vector<MXTensor>* outputs,
                        const OpResource& resource) override {
    const MXTensor& noise = inputs->front();
    Call call{};
    call.on_gpu = on_gpu_;
    for (size_t i = 0; i < readers_.size(); ++i) {
      void* copy = (*outputs)[i].data_ptr;
      DeviceOf(call).memory.copy(copy, noise.data_ptr, noise.size() * sizeof(float),
                                 resource.get_cuda_stream());
      const std::lock_guard<std::mutex> lock(mutex);
      // If a call fails, MXNet skips its later readers without telling us. Their entry then stays
      // until another call's noise has the same address, and is replaced here.
      unread.insert_or_assign(copy, Unread{{held_, &*held_->origin}, readers_[i]});
    }
    return MX_SUCCESS;
  }

 private:
  // MXNet may delete this state before the readers have run, so each Unread holds these too.
  struct Held {
    std::vector<std::shared_ptr<const PackedNode>> nodes;
    std::optional<Origin> origin;
  };

  const bool on_gpu_;
  const std::shared_ptr<Held> held_ = std::make_shared<Held>();
  std::vector<size_t> readers_;  // the number of nodes that read each output
};

MXReturnValue Count(const Dictionary& attributes, int* inputs, int* outputs) {
  const std::string& readers = attributes.at("readers");
  *inputs = 1;
  *outputs = std::count(readers.begin(), readers.end(), '\n') + 1;
  return MX_SUCCESS;
}

// Gives each output the input's shape or type.
template <typename Values>
MXReturnValue Infer(const Dictionary&, Values* inputs, Values* outputs) {
  outputs->assign(outputs->size(), inputs->front());
  return MX_SUCCESS;
}

MXReturnValue CreateState(const Dictionary& attributes, const MXContext& context, const Dimensions&,
                          std::vector<int>, CustomStatefulOp** state) {
  *state = CustomStatefulOp::create<SharedState>(&attributes, &context);
  return MX_SUCCESS;
}

}  // namespace

void RegisterSharedState() {
  CustomOp& op = Registry<CustomOp>::get()->add("_shared_dropblock_state");
  op.setParseAttrs(Count).setInferType(Infer).setInferShape(Infer);
  op.setCreateOpState(CreateState, "cpu").setCreateOpState(CreateState, "gpu");
}

std::shared_ptr<const Origin> TakeOrigin(const void* noise) {
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = unread.find(noise);
  // MXNet skips operators after a failure, and may have skipped the one that writes the noise.
  if (found == unread.end()) Refuse("this call cannot run, because an earlier operator has failed");
  const auto origin = found->second.origin;
  if (--found->second.readers == 0) unread.erase(found);
  return origin;
}

}  // namespace dropblock::lib_api
