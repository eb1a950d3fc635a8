// Device memory that one stream's calls pass on to each other, and solving a rate on the device.
#pragma once

#include <map>
#include <mutex>

#include "core/mask/params.h"
#include "cuda/launch.cuh"

namespace dropblock::cuda {

// The distributions last solved for one plane, for rates that only the device knows. A network's
// nodes share a few planes and rates, so when a rate changes only the first of each has to solve.
struct alignas(128) DistributionCache {
  static constexpr uint32_t kRates = 16;

  unsigned long long tags[kRates];  // the plane's serial number and the rate's bits
  StartDistribution distributions[kRates];
  uint32_t stored;  // how many so far; a new one replaces the oldest
};

// How the thread blocks of DrawAndPass divide its work, and learn that the mask is whole.
struct Handover {
  unsigned long long tickets;  // launches so far in the high half, started thread blocks in the low
  // The launches that have finished drawing. It is polled, so it has a cache line to itself.
  alignas(128) uint32_t drawn;
};

// Calls on one stream never overlap, and each leaves this ready for the next. So no call needs a
// kernel to clear it.
class Workspace {
 public:
  struct Slot {
    DistributionCache* cache;
    uint32_t serial;
  };

  static Workspace& Of(int device, cudaStream_t stream) {
    static std::mutex mutex;
    // Never freed: MXNet's threads may still launch while static objects are destroyed.
    static auto& all = *new std::map<std::pair<int, cudaStream_t>, Workspace>;
    const std::lock_guard<std::mutex> lock(mutex);
    return all.try_emplace({device, stream}, stream).first->second;
  }

  explicit Workspace(cudaStream_t stream) {
    Check(cudaMalloc(&memory_, sizeof(Memory)));
    Check(cudaMemsetAsync(memory_, 0, sizeof(Memory), stream));
  }

  // For IsLastToCount. It is zero between calls.
  unsigned long long* KeptTotal() const { return &memory_->total; }

  Handover* MaskHandover() const { return &memory_->handover; }

  // The cache for a plane. A new plane takes the oldest one's, with a new serial number.
  Slot SlotFor(const Plane& plane) {
    uint32_t index = 0;
    while (index < kSlots && memcmp(&owners_[index].plane, &plane, sizeof(plane)) != 0) ++index;
    if (index == kSlots) {
      index = ++last_serial_ % kSlots;
      owners_[index] = {plane, last_serial_};
    }
    return {&memory_->cache[index], owners_[index].serial};
  }

 private:
  static constexpr uint32_t kSlots = 56;  // which makes about 128 KB

  struct Memory {
    unsigned long long total;
    Handover handover;
    DistributionCache cache[kSlots];
  }* memory_;

  struct {
    Plane plane;
    uint32_t serial;
  } owners_[kSlots] = {};
  uint32_t last_serial_ = 0;
};

// SolveGamma's search, by a warp. Each lane tries one candidate a round, which settles five bits.
struct WarpSearch {
  template <typename Holds>
  DROPBLOCK_INLINE uint32_t operator()(Holds holds) const {
    uint32_t found = 0;
#ifdef __CUDA_ARCH__
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll 1
    for (int shift = 25; shift >= 0; shift -= 5) {
      const uint32_t candidate = found + (lane << shift);
      const bool passes = lane > 0 && candidate < kBitsOfOne && holds(candidate);
      found += __popc(__ballot_sync(~0u, passes)) << shift;
    }
#endif
    return found;
  }
};

__device__ __forceinline__ unsigned long long TagOf(const Workspace::Slot& slot, float rate) {
  return static_cast<unsigned long long>(slot.serial) << 32 | __float_as_uint(rate);
}

// For a whole warp. Returns whether the cache held the distribution. If not, each thread block
// solves for itself: waiting for another would hang if that one were not running yet.
__device__ __forceinline__ bool FindDistribution(const Workspace::Slot& slot, const Plane& plane,
                                                 float rate, StartDistribution* distribution) {
  const uint32_t known = __ballot_sync(
      ~0u, slot.cache->tags[threadIdx.x % DistributionCache::kRates] == TagOf(slot, rate));
  if (known) {
    const auto* words =
        reinterpret_cast<const uint32_t*>(slot.cache->distributions + LowestSetBit(known));
    for (uint32_t i = threadIdx.x % 32; i < sizeof(StartDistribution) / 4; i += 32) {
      reinterpret_cast<uint32_t*>(distribution)[i] = words[i];
    }
  } else {
    const float gamma = SolveGamma(plane, rate, WarpSearch());
    if (threadIdx.x % 32 == 0) FillDistribution(gamma, distribution);
  }
  __syncwarp();
  return known;
}

// For one thread, once no thread block of the kernel reads the slot any more.
__device__ __forceinline__ void StoreDistribution(const Workspace::Slot& slot, float rate,
                                                  const StartDistribution& distribution) {
  const uint32_t index = slot.cache->stored++ % DistributionCache::kRates;
  slot.cache->tags[index] = TagOf(slot, rate);
  slot.cache->distributions[index] = distribution;
}

// For one thread in each of `counting` thread blocks: adds its `kept` cells to the total. In the
// last to get here it returns true, with the total in `kept`.
__device__ __forceinline__ bool IsLastToCount(unsigned long long* total, uint32_t counting,
                                              uint32_t& kept) {
  // One atomic counts the thread blocks in its high half and the kept cells in its low half.
  const unsigned long long before = atomicAdd(total, 1ull << 32 | kept);
  if (before >> 32 != counting - 1) return false;
  *total = 0;
  kept += uint32_t(before);
  return true;
}

}  // namespace dropblock::cuda
