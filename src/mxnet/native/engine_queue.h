// A queue of calls that MXNet's engine keeps in order. For the full registration only.
#pragma once

#include "mxnet/native/wheel_layouts.h"
#include "ops/records.h"

namespace dropblock::native {

// Each call, and each change, writes the queue's engine variable.
class EngineQueue : public ops::CallQueue {
 public:
  // Each thread has its own, as it has its own generators. That of a thread of MXNet's own
  // stands apart: a layer in a CustomOp or in a Function's backward would otherwise wait for later
  // calls, which wait for it.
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
