#include "cuda/device.h"

#include <algorithm>

#include "cuda/apply.cuh"
#include "cuda/draw/draw.cuh"
#include "cuda/draw_and_pass.cuh"
#include "cuda/fused.cuh"

namespace dropblock::cuda {
namespace {

void Copy(void* to, const void* from, size_t bytes, void* stream) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, InOrder(stream).stream));
}

void Fetch(void* host, const void* from, size_t bytes, void* stream) {
  Check(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, InOrder(stream).stream));
  Check(cudaStreamSynchronize(InOrder(stream).stream));
}

// Returns a counter that holds zero, in pinned host memory that kernels can read and write too.
// Counters are reused and never freed, since freeing pinned memory waits for the device.
std::shared_ptr<uint64_t> NewCount() {
  static auto& mutex = *new std::mutex;
  static auto& spare = *new std::vector<uint64_t*>;
  const std::lock_guard<std::mutex> lock(mutex);
  if (spare.empty()) {
    constexpr size_t kBatch = 512;
    uint64_t* counts;
    Check(cudaHostAlloc(&counts, kBatch * sizeof(*counts),
                        cudaHostAllocPortable | cudaHostAllocMapped));
    for (size_t i = 0; i < kBatch; ++i) spare.push_back(counts + i);
  }
  uint64_t* count = spare.back();
  spare.pop_back();
  *count = 0;
  return {count, [](uint64_t* unused) {
            const std::lock_guard<std::mutex> lock(mutex);
            spare.push_back(unused);
          }};
}

}  // namespace

const Device kDevice{Draw,
                     Load,
                     LaunchApply,
                     LaunchFusedForward,
                     DrawThenFusedForward,
                     LaunchFusedBackward,
                     Unpack,
                     {Copy, Fetch, Clear, NewCount}};

bool ForceStrategy(std::string_view name) {
  constexpr std::string_view kNames[] = {"auto", "serial", "small-tiles", "little-memory",
                                         "two-launches"};
  const auto found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames)) return false;
  strategy = Strategy(found - kNames);
  return true;
}

}  // namespace dropblock::cuda
