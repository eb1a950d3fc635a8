#include "ops/records.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

namespace dropblock::ops {
namespace {

// These two objects are never destroyed, because MXNet's threads may still release records while
// static objects are being destroyed. The mutex is recursive, because NaiveEngine runs a change
// inside Push, whose caller already holds the lock.
auto& mutex = *new std::recursive_mutex;
auto& records = *new std::unordered_map<uint64_t, std::weak_ptr<Record>>;

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(mutex) {}
};

// Returns the views that a node's state or a pending call still holds, and removes the other views
// from `views`.
template <typename View>
std::vector<std::shared_ptr<View>> Living(std::vector<std::weak_ptr<View>>& views) {
  std::vector<std::shared_ptr<View>> living;
  for (const auto& view : views) {
    if (auto held = view.lock()) living.push_back(std::move(held));
  }
  if (living.size() < views.size()) views.assign(living.begin(), living.end());
  return living;
}

}  // namespace

void Share::Assign(double share) {
  const Lock lock;
  newest_ = share;
  for (const auto& view : Living(views_)) {
    view->queue->Push([view, share] {
      const Lock lock;
      view->share = share;
    });
  }
}

Wait Share::WaitNeeded() {
  const Lock lock;
  Wait most = Wait::kForNothing;
  for (const auto& view : Living(views_)) most = std::max(most, view->queue->WaitNeeded());
  return most;
}

std::shared_ptr<Share::View> Share::ViewFor(const std::shared_ptr<CallQueue>& queue) {
  const Lock lock;
  for (const auto& view : Living(views_)) {
    if (view->queue == queue) return view;
  }
  const auto view = std::make_shared<View>(View{queue, newest_});
  views_.push_back(view);
  return view;
}

std::shared_ptr<Record> Record::Create(uint64_t number) {
  const Lock lock;
  const auto record = std::make_shared<Record>();
  record->number_ = number;
  records[number] = record;
  return record;
}

std::shared_ptr<Record> Record::Find(uint64_t number) {
  const Lock lock;
  const auto found = records.find(number);
  return found == records.end() ? nullptr : found->second.lock();
}

Record::~Record() {
  const Lock lock;
  records.erase(number_);
}

void Record::Assign(const Settings& settings, std::shared_ptr<Share> share) {
  const Lock lock;
  newest_ = settings;
  share_ = std::move(share);
  for (const auto& view : Living(views_)) {
    view->queue_->Push([view, settings, share = share_ ? share_->ViewFor(view->queue_) : nullptr] {
      const Lock lock;
      view->settings_ = settings;
      view->share_ = share;
    });
  }
}

Settings Record::Newest() const {
  const Lock lock;
  return newest_;
}

bool Record::HasViews() {
  const Lock lock;
  return !Living(views_).empty();
}

bool Record::NeedsWait() {
  const Lock lock;
  for (const auto& view : Living(views_)) {
    if (view->queue_->WaitNeeded() != Wait::kForNothing) return true;
  }
  return false;
}

std::shared_ptr<RecordView> Record::ViewOn(ContextKey context,
                                           const std::shared_ptr<CallQueue>& queue,
                                           bool on_that_queue) {
  const Lock lock;
  // The replica is assigned here, as the call is made. The order in which contexts later run their
  // calls depends on timing.
  ReplicaOf(context);
  for (const auto& view : Living(views_)) {
    const bool is_apart = on_that_queue || queue->StandsApart() || view->queue_->StandsApart();
    const bool fits =
        is_apart ? view->queue_ == queue : view->queue_->WaitNeeded() == queue->WaitNeeded();
    if (view->context_ == context && fits) return view;
  }
  const auto view = std::make_shared<RecordView>();
  view->record_ = shared_from_this();
  view->context_ = context;
  view->queue_ = queue;
  view->settings_ = newest_;
  view->share_ = share_ ? share_->ViewFor(queue) : nullptr;
  views_.push_back(view);
  return view;
}

Progress Record::GetProgress() const {
  const Lock lock;
  Progress progress = progress_;
  for (auto& [replica, calls] : progress.calls) calls += GpuCountOf(replica);
  return progress;
}

void Record::SetProgress(const Progress& progress) {
  const Lock lock;
  progress_ = progress;
  gpu_counts_.clear();
}

void Record::SeeShape(const Sizes& data) {
  const Lock lock;
  last_shape_ = data;
}

Sizes Record::LastShape() const {
  const Lock lock;
  return last_shape_;
}

uint64_t Record::ReplicaOf(ContextKey context) {
  auto& [first_call, calls, replicas, contexts, by_device] = progress_;
  if (const auto known = replicas.find(context); known != replicas.end()) return known->second;
  uint64_t replica = std::find(contexts.begin(), contexts.end(), context) - contexts.begin();
  if (replica == contexts.size() && by_device) {
    replica = context / 2;
  } else {
    const auto has_it = [&](const auto& other) { return other.second == replica; };
    while (std::any_of(replicas.begin(), replicas.end(), has_it)) ++replica;
  }
  calls.emplace(replica, first_call);
  return replicas[context] = replica;
}

uint64_t Record::GpuCountOf(uint64_t replica) const {
  const auto found = gpu_counts_.find(replica);
  return found != gpu_counts_.end() && gpu_process_ == getpid() ? *found->second : 0;
}

RecordView::Values RecordView::Read() const {
  const Lock lock;
  return {settings_, share_ ? std::optional(share_->share) : std::nullopt};
}

RecordView::Place RecordView::TakePlace() {
  const Lock lock;
  const uint64_t replica = record_->ReplicaOf(context_);
  return {record_->progress_.calls[replica]++ + record_->GpuCountOf(replica), uint32_t(replica)};
}

void RecordView::LetGpuTakePlace(const Device& device, GpuNoise* noise) {
  const Lock lock;
  const uint64_t replica = record_->ReplicaOf(context_), call = record_->progress_.calls[replica];
  auto& counts = record_->gpu_counts_;
  if (!counts.count(replica)) {
    counts.emplace(replica, device.memory.new_count());
    record_->gpu_process_ = getpid();
  }
  noise->masks = counts[replica].get();
  if (noise->position == GpuNoise::kMasksCounted) noise->call = call, noise->replica = replica;
}

std::vector<std::shared_ptr<RecordView>> ViewsFor(const Operator& op, ContextKey context,
                                                  std::shared_ptr<CallQueue>& queue) {
  std::vector<std::shared_ptr<RecordView>> views;
  bool is_settled = false;
  for (Record* record : op.Follows()) {
    views.push_back(record ? record->ViewOn(context, queue, is_settled) : nullptr);
    if (record) queue = views.back()->Queue(), is_settled = true;
  }
  return views;
}

}  // namespace dropblock::ops
