#include "mxnet/lib_api/origin.h"

#include <algorithm>
#include <atomic>

#include "ops/calls.h"

namespace dropblock::lib_api {
namespace {

using namespace ops;

std::atomic<int (*)()> current_cpu{[] { return 0; }};

// A queue that runs each change at once. lib_api has no way to order a change among the calls, so
// the Python package first waits for the calls that `wait` names.
struct DrainedQueue : CallQueue {
  explicit DrainedQueue(Wait wait) : wait(wait) {}
  void Push(std::function<void()> change) override { change(); }
  Wait WaitNeeded() const override { return wait; }

  const Wait wait;
};

std::shared_ptr<CallQueue> QueueFor(Wait wait) {
  // The queues are never destroyed, because MXNet's threads may use them while the process ends.
  static const auto& queues =
      *new std::vector{std::make_shared<DrainedQueue>(Wait::kForNothing),
                       std::make_shared<DrainedQueue>(Wait::kForNotedCalls),
                       std::make_shared<DrainedQueue>(Wait::kForEverything)};
  // The package does not note a call that is made on one of MXNet's own threads.
  if (wait == Wait::kForNotedCalls && ThisThread().is_callback) wait = Wait::kForEverything;
  return queues[int(wait)];
}

}  // namespace

Origin::Origin(const std::vector<Record*>& records, bool gpu, uint32_t device, Wait wait)
    : salt(ThisThread().salt) {
  // Asking Python for the CPU's number is slow, so this asks only if there is a record to view.
  if (std::all_of(records.begin(), records.end(), std::logical_not())) return;
  const ContextKey context = KeyOf(gpu, gpu ? device : current_cpu.load()());
  const auto queue = QueueFor(wait);
  for (Record* record : records) {
    if (record) views_.emplace(record, record->ViewOn(context, queue));
  }
}

std::shared_ptr<RecordView> Origin::ViewOf(Record* record) const {
  return record ? views_.at(record) : nullptr;
}

void SetCurrentCpuGetter(int (*current)()) { current_cpu = current; }

}  // namespace dropblock::lib_api
