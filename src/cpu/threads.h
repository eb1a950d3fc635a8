// Sharing work among OpenMP's threads.
#pragma once

#include <omp.h>

#include <numeric>

#include "core/arithmetic.h"

namespace dropblock::cpu {

// This is set in a forked process. libgomp's threads do not survive a fork, and libgomp would wait
// for them forever.
inline bool use_one_thread = false;

// Returns the number of threads for a tensor of `cells` cells: either one, or OpenMP's whole team.
// With the whole team, each thread tends to get the same samples as in the previous operator.
inline uint32_t ThreadsFor(uint32_t cells) {
  // Waking the team takes about as long as one thread needs for this many cells.
  constexpr uint32_t kWorthWaking = 1 << 17;
  return use_one_thread || cells < kWorthWaking ? 1 : omp_get_max_threads();
}

// Calls `work(part)` for each part below `parts`, each on a thread of its own. Two or more parts
// wake the whole team, even if some threads get no work. libgomp ends the threads that a smaller
// team leaves out, and MXNet's next operator would have to create them again.
template <typename Work>
void InParallel(uint32_t parts, Work work) {
  if (parts == 1) return work(0);
#pragma omp parallel for
  for (uint32_t part = 0; part < parts; ++part) work(part);
}

// Splits the cells into one range for each thread, and calls `work(begin, end)` on each range.
// Every range begins at a multiple of `granule`.
template <typename Work>
void SplitCells(uint32_t cells, Work work, uint64_t granule = 1) {
  // 512 cells are a cache line of the mask, so no two threads touch one line of any array.
  granule = std::lcm(granule, 512);
  const uint64_t size = CeilDiv<uint64_t>(cells, granule * ThreadsFor(cells)) * granule;
  InParallel(CeilDiv<uint64_t>(cells, size),
             [&](uint32_t part) { work(part * size, Min<uint64_t>(cells, (part + 1) * size)); });
}

}  // namespace dropblock::cpu
