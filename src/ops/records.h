// A record holds the values of a layer that can change while the layer's graphs run, such as p. A
// graph node holds only the record's number.
//
// MXNet runs a call long after Python has made it, so a call cannot read the newest values. It
// reads a view instead, which is a copy of the values for one context. Each change reaches a view
// through a queue, behind the calls that were made before the change. Everything here may be used
// from any thread.
#pragma once

#include <map>

#include "core/device.h"
#include "ops/operator.h"

namespace dropblock::ops {

// An MXNet context as one number: twice its device's number, plus one for a GPU.
using ContextKey = uint64_t;
inline ContextKey KeyOf(bool gpu, uint32_t device) { return 2 * uint64_t{device} + gpu; }

// What the Python package must wait for before it makes a change, from the least to the most. Noted
// calls are the calls that the package has passed to `note_call` in
// mxnet_dropblock/_portable/ordering.py. That file uses the same numbers as this enum.
enum class Wait { kForNothing, kForNotedCalls, kForEverything };

// A queue of operator calls, which run in the order in which they were made.
class CallQueue {
 public:
  virtual ~CallQueue() = default;
  // Runs `change` after the calls made so far, and before any later call.
  virtual void Push(std::function<void()> change) = 0;
  // Returns what the caller must wait for before `Push`, if the queue cannot order a change by
  // itself.
  virtual Wait WaitNeeded() const { return Wait::kForNothing; }
  // Whether this queue must stay independent of all other queues: its calls must not wait for their
  // calls, and their calls must not wait for its calls.
  virtual bool StandsApart() const { return false; }
};

// The fraction of p that a schedule lets its layers drop. All of those layers' records point to one
// Share, so one change reaches them all. Like a record, a Share is read through views.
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

// How many masks each replica has drawn, and which context is which replica. A replica is a layer's
// copy on one device, and each replica has its own sequence of masks.
struct Progress {
  uint64_t first_call = 0;                  // where a replica that is not yet in `calls` starts
  std::map<uint64_t, uint64_t> calls;       // the number of each replica's next call
  std::map<ContextKey, uint64_t> replicas;  // the replica of each context met so far
  // A new context's replica is its index in this list. A context that is not listed takes its
  // device's number if `by_device` is set, and otherwise the first index past the list. If an index
  // is already taken, the context gets the next free number.
  std::vector<ContextKey> contexts;
  bool by_device = false;
};

class Record : public std::enable_shared_from_this<Record> {
 public:
  // Returns a new record. `Find` returns that record for `number` for as long as anything holds it.
  static std::shared_ptr<Record> Create(uint64_t number);
  static std::shared_ptr<Record> Find(uint64_t number);
  ~Record();

  void Assign(const Settings& settings, std::shared_ptr<Share> share);
  Settings Newest() const;
  bool HasViews();
  bool NeedsWait();

  // Returns the view for calls on `context`. It reuses a view on that context whose queue needs the
  // same kind of Wait as `queue`. So calls that are registered in the same way share a view and its
  // queue, and that queue also keeps a seeded sequence in order. If `on_that_queue` is set, or if
  // either queue stands apart, only a view on `queue` itself is reused. If no view fits, this makes
  // a new view on `queue`.
  std::shared_ptr<RecordView> ViewOn(ContextKey context, const std::shared_ptr<CallQueue>& queue,
                                     bool on_that_queue = false);

  // Use these two methods only while no operator call is pending.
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
  // For each replica, the number of masks that a GPU has counted, which adds to the count in
  // `progress_`. See GpuNoise.
  std::map<uint64_t, std::shared_ptr<uint64_t>> gpu_counts_;
  // The process that owns the memory of `gpu_counts_`. A forked child does not inherit that memory.
  int gpu_process_ = 0;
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

  // Returns the values as they were when the running call was made.
  Values Read() const;
  // Returns the running call's place in its replica's sequence of masks, and advances the sequence.
  // Only a call that drops may use this.
  Place TakePlace();
  // Replaces TakePlace for a call whose kernel decides whether it drops. Gives `noise` the counter
  // that the kernel advances if it does drop, and for a seeded layer the place to count from.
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

// Returns the views for the state that MXNet keeps for a node. There is a view for each record in
// Operator::Follows, and null for each null entry. A state can be in only one queue, so all its
// views use the same queue. That is the queue of the first record's view, which is `queue` itself
// if the view is new. On return, `queue` holds the queue that was chosen.
std::vector<std::shared_ptr<RecordView>> ViewsFor(const Operator& op, ContextKey context,
                                                  std::shared_ptr<CallQueue>& queue);

}  // namespace dropblock::ops
