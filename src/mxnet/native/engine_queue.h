// A queue of calls that MXNet's engine keeps in order. Only the full registration uses it.
#pragma once

#include "mxnet/native/wheel_layouts.h"
#include "ops/records.h"

namespace dropblock::native {

// Each call and each change counts as a write to the queue's engine variable, and the engine runs
// the writes to a variable in order.
class EngineQueue : public ops::CallQueue {
 public:
  // Returns the calling thread's queue for `context`. Each thread has its own queues, just as it
  // has its own generators. If MXNet started the thread, the queue stands apart (see CallQueue). In
  // a shared queue, a layer in a CustomOp or in a Function's backward would wait for later calls,
  // which in turn wait for that layer.
  static std::shared_ptr<ops::CallQueue> OfThisThread(wheel::Context context);

  EngineQueue(wheel::Context context, bool stands_apart);
  ~EngineQueue() override;

  void Push(std::function<void()> change) override;
  bool StandsApart() const override { return stands_apart_; }
  void* Variable() const { return variable_; }

 private:
  const wheel::Context context_;
  const bool stands_apart_;
  const int process_;
  void* variable_;
};

}  // namespace dropblock::native
