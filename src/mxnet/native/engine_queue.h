// A queue of calls that MXNet's engine keeps in order. For the full registration only.
#pragma once

#include "mxnet/native/wheel_layouts.h"
#include "ops/records.h"

namespace dropblock::native {

// Each call, and each change, writes the queue's engine variable.
class EngineQueue : public ops::CallQueue {
 public:
  // Each thread has its own, as it has its own generators. With one for all, a layer inside a
  // CustomOp would wait for later calls, which wait for that CustomOp.
  static std::shared_ptr<ops::CallQueue> OfThisThread(wheel::Context context);

  explicit EngineQueue(wheel::Context context);
  ~EngineQueue() override;

  void Push(std::function<void()> change) override;
  void* Variable() const { return variable_; }

 private:
  const wheel::Context context_;
  const int process_;
  void* variable_;
};

}  // namespace dropblock::native
