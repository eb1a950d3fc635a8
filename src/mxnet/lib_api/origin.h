// What a node on the portable path has to learn while its call is being made. The call runs later,
// on one of MXNet's threads, where none of this can be asked.
#pragma once

#include "ops/records.h"

namespace dropblock::lib_api {

struct Origin {
  // Reads the calling thread's identity and context. `records` are the records that the call
  // follows, and may hold nulls. `wait` is what a change of those records must wait for.
  Origin(const std::vector<ops::Record*>& records, bool gpu, uint32_t device, ops::Wait wait);

  // Returns the view of one of the records, or null for null.
  std::shared_ptr<ops::RecordView> ViewOf(ops::Record* record) const;

  // The calling thread's salt. See ThreadIdentity.
  const uint64_t salt;

 private:
  // While a view lives, its record stays alive, and a change of the record waits for pending calls.
  std::map<ops::Record*, std::shared_ptr<ops::RecordView>> views_;
};

// Sets the function that returns the number of the calling thread's current CPU context. It is
// needed because lib_api reports every CPU context as cpu(0).
void SetCurrentCpuGetter(int (*current)());

}  // namespace dropblock::lib_api
