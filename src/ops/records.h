// The part of a layer that can change while its graphs run. A node holds only a record's number.
//
// MXNet runs a call long after Python has made it, so a call cannot read the newest values. It
// reads a view: a copy of them for one context, to which each change is queued behind the calls
// that were made before it. Everything here may be used from any thread.
#pragma once

#include <map>

#include "core/device.h"
#include "ops/operator.h"

namespace dropblock::ops {

// A context as one number: twice its device's number, plus one for a GPU.
using ContextKey = uint64_t;
inline ContextKey KeyOf(bool gpu, uint32_t device) { return 2 * uint64_t{device} + gpu; }

// What the package must wait for before it makes a change, from the least to the most.
// mxnet_dropblock/_portable/ordering.py has the same numbers.
enum class Wait { kForNothing, kForNotedCalls, kForEverything };

// Calls that run in the order in which they were made.
class CallQueue {
 public:
  virtual ~CallQueue() = default;
  // Runs `change` after the calls made so far, and before any later one.
  virtual void Push(std::function<void()> change) = 0;
  // What `Push` leaves to its caller.
  virtual Wait WaitNeeded() const { return Wait::kForNothing; }
  // Whether its calls must not wait for another queue's, nor the reverse.
  virtual bool StandsApart() const { return false; }
};

// A schedule's share of p. One change serves all of the schedule's layers.
class Share {
 public:
  struct View {
    std::shared_ptr<CallQueue> queue;
    double share;
  };

  void Assign(double share);
  Wait WaitNeeded();
  std::shared_ptr<View> ViewFor(const std::shared_ptr<CallQueue>& queue);

 private:
  double newest_ = 0;
  std::vector<std::weak_ptr<View>> views_;
};

struct Settings {
  double p;
  uint64_t revision;  // how often p has been assigned
  bool always;
  Sizes block;
};

// How many masks each replica has drawn, and which context is which replica.
struct Progress {
  uint64_t first_call = 0;                  // of a replica that is not in `calls`
  std::map<uint64_t, uint64_t> calls;       // by replica
  std::map<ContextKey, uint64_t> replicas;  // of the contexts met so far
  // A new context asks for its place in this list. Without one, it takes its device's number if
  // `by_device`, and otherwise the first number after the list.
  std::vector<ContextKey> contexts;
  bool by_device = false;
};

class Record : public std::enable_shared_from_this<Record> {
 public:
  // A new record, which `Find` knows for as long as anything holds it.
  static std::shared_ptr<Record> Create(uint64_t number);
  static std::shared_ptr<Record> Find(uint64_t number);
  ~Record();

  void Assign(const Settings& settings, std::shared_ptr<Share> share);
  Settings Newest() const;
  bool HasViews();
  bool NeedsWait();

  // One registration's calls on a context share a view, and so a queue, which also orders a seeded
  // sequence. A new view takes `queue`. With `on_that_queue`, no view on another one will do.
  // Nor will one if either queue stands apart.
  std::shared_ptr<RecordView> ViewOn(ContextKey context, const std::shared_ptr<CallQueue>& queue,
                                     bool on_that_queue = false);

  // These two are for while no call is pending.
  Progress GetProgress() const;
  void SetProgress(const Progress& progress);

  void SeeShape(const Sizes& data);
  Sizes LastShape() const;

 private:
  friend class RecordView;
  uint64_t ReplicaOf(ContextKey context);
  uint64_t GpuCountOf(uint64_t replica) const;

  uint64_t number_ = 0;
  Settings newest_{0, 0, false, {1}};
  std::shared_ptr<Share> share_;
  std::vector<std::weak_ptr<RecordView>> views_;
  Progress progress_;
  // By replica: the masks that a GPU has counted, on top of `progress_`. See GpuNoise.
  std::map<uint64_t, std::shared_ptr<uint64_t>> gpu_counts_;
  int gpu_process_ = 0;  // a forked child does not inherit that memory
  Sizes last_shape_;
};

class RecordView {
 public:
  struct Values : Settings {
    std::optional<double> share;
  };
  struct Place {
    uint64_t call;
    uint32_t replica;
  };

  // For a running call: the values as they were when it was made.
  Values Read() const;
  // For a running call that drops: its place in the sequence.
  Place TakePlace();
  // For one that leaves it to the GPU whether it drops: fills in where that is to count.
  void LetGpuTakePlace(const Device& device, GpuNoise* noise);

  const std::shared_ptr<CallQueue>& Queue() const { return queue_; }

 private:
  friend class Record;

  std::shared_ptr<Record> record_;
  ContextKey context_;
  std::shared_ptr<CallQueue> queue_;
  Settings settings_;
  std::shared_ptr<Share::View> share_;
};

// The views for a node's state, one for each of Operator::Follows and null where that is. A state
// has a single place among the calls, so they all have one queue. That is left in `queue`, which is
// taken if the first record has none yet.
std::vector<std::shared_ptr<RecordView>> ViewsFor(const Operator& op, ContextKey context,
                                                  std::shared_ptr<CallQueue>& queue);

}  // namespace dropblock::ops
