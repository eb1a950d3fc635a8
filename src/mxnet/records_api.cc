// The entry points through which the Python package owns records and shares (see ops/records.h).
#include "ops/json.h"
#include "ops/records.h"

using namespace dropblock::ops;

namespace {

using RecordHandle = std::shared_ptr<Record>;
using ShareHandle = std::shared_ptr<Share>;

struct ShareChange {
  ShareHandle share;
  double value;
};

std::map<uint64_t, uint64_t> ReadPairs(const uint64_t* numbers, size_t count) {
  std::map<uint64_t, uint64_t> pairs;
  for (size_t i = 0; i + 1 < count; i += 2) pairs[numbers[i]] = numbers[i + 1];
  return pairs;
}

std::string ToJson(uint64_t number) { return std::to_string(number); }

std::string ToJson(const std::pair<const uint64_t, uint64_t>& pair) {
  return JsonRow({ToJson(pair.first), ToJson(pair.second)});
}

template <typename Items>
std::string ListToJson(const Items& items) {
  return JsonList(items, [](const auto& item) { return ToJson(item); });
}

}  // namespace

extern "C" {

ShareHandle* DropblockCreateShare() { return new ShareHandle(std::make_shared<Share>()); }

void DropblockFreeShare(ShareHandle* share) { delete share; }

void DropblockAssignShare(ShareHandle* share, double value) { (*share)->Assign(value); }

int DropblockShareWaitNeeded(ShareHandle* share) { return int((*share)->WaitNeeded()); }

// Returns an assignment that the package gives to MXNet's engine, which runs and frees it with the
// next two functions. On the portable path, this lets a ramp raise its share without waiting for
// pending calls. The package may also push a null change, which only keeps other work in order.
ShareChange* DropblockCreateShareChange(ShareHandle* share, double value) {
  return new ShareChange{*share, value};
}

void DropblockRunShareChange(void* /* run context */, ShareChange* change) {
  if (change) change->share->Assign(change->value);
}

void DropblockFreeShareChange(ShareChange* change) { delete change; }

RecordHandle* DropblockCreateRecord(uint64_t number) {
  return new RecordHandle(Record::Create(number));
}

void DropblockFreeRecord(RecordHandle* record) { delete record; }

// `share` is null if the layer has neither a schedule nor a ramp.
void DropblockAssignRecord(RecordHandle* record, double p, uint64_t revision, bool always,
                           const uint64_t* block, size_t axes, ShareHandle* share) {
  (*record)->Assign({p, revision, always, Sizes(block, block + axes)}, share ? *share : nullptr);
}

bool DropblockRecordHasViews(RecordHandle* record) { return (*record)->HasViews(); }

bool DropblockRecordNeedsWait(RecordHandle* record) { return (*record)->NeedsWait(); }

// Whether a node or a call holds the record. On the portable path, a node cannot hold a record.
bool DropblockRecordIsHeld(RecordHandle* record) { return record->use_count() > 1; }

// Returns the shape of the last call's data as a JSON list, which is empty before the first call.
const char* DropblockGetLastShape(RecordHandle* record) {
  thread_local std::string text;
  return (text = ListToJson((*record)->LastShape())).c_str();
}

// Returns a JSON list of Progress's members, with each map as a list of pairs.
const char* DropblockGetProgress(RecordHandle* record) {
  thread_local std::string text;
  const Progress progress = (*record)->GetProgress();
  text = JsonRow({ToJson(progress.first_call), ListToJson(progress.calls),
                  ListToJson(progress.replicas), ListToJson(progress.contexts),
                  progress.by_device ? "true" : "false"});
  return text.c_str();
}

// `calls` and `replicas` are maps, each passed as an array in which keys and values alternate.
void DropblockSetProgress(RecordHandle* record, uint64_t first_call, const uint64_t* calls,
                          size_t calls_size, const uint64_t* replicas, size_t replicas_size,
                          const uint64_t* contexts, size_t contexts_size, bool by_device) {
  (*record)->SetProgress({first_call, ReadPairs(calls, calls_size),
                          ReadPairs(replicas, replicas_size),
                          std::vector(contexts, contexts + contexts_size), by_device});
}

}  // extern "C"
