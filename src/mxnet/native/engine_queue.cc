#include "mxnet/native/engine_queue.h"

#include <unistd.h>

#include <mutex>

#include "mxnet/native/wheel_check.h"
#include "ops/calls.h"

namespace dropblock::native {
namespace {

using namespace ops;
using namespace wheel;

// Engine variables are reused and never deleted, because at exit the engine may already be unable
// to delete them.
auto& spare_mutex = *new std::mutex;
auto& spare_variables = *new std::vector<void*>;

}  // namespace

std::shared_ptr<CallQueue> EngineQueue::OfThisThread(Context context) {
  thread_local std::map<ContextKey, std::shared_ptr<CallQueue>> queues;
  auto& queue = queues[KeyOf(context.device_type == kGpu, context.device_id)];
  const bool apart = ThisThread().is_callback;
  if (!queue || queue->StandsApart() != apart)
    queue = std::make_shared<EngineQueue>(context, apart);
  return queue;
}

EngineQueue::EngineQueue(Context context, bool stands_apart)
    : context_(context), stands_apart_(stands_apart), process_(getpid()) {
  const std::lock_guard<std::mutex> lock(spare_mutex);
  if (spare_variables.empty()) spare_variables.push_back(Mxnet().get_engine()->NewVariable());
  variable_ = spare_variables.back();
  spare_variables.pop_back();
}

EngineQueue::~EngineQueue() {
  const std::lock_guard<std::mutex> lock(spare_mutex);
  spare_variables.push_back(variable_);
}

void EngineQueue::Push(std::function<void()> change) {
  using Change = std::function<void()>;
  // The change runs on the same context's worker as the calls, so that a GPU never waits for the
  // CPU's worker. A forked child cannot use a GPU, so there the change runs on the CPU.
  const Context context =
      context_.device_type == kGpu && getpid() != process_ ? Context{kCpu, 0} : context_;
  // Without kNoSkip, the engine would skip the change after any call that failed.
  const OperationKind kind = kNoSkip;
  Mxnet().push([](void*, void* held) { (*static_cast<Change*>(held))(); },
               new Change(std::move(change)), [](void* held) { delete static_cast<Change*>(held); },
               &context, nullptr, 0, &variable_, 1, &kind, 0, "DropblockChange");
}

}  // namespace dropblock::native
