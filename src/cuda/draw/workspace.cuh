// The device memory that the calls on one CUDA stream share, and the device code that uses it. That
// code counts kept cells, and turns a drop rate into a StartDistribution, which is called solving.
#pragma once

#include <map>
#include <mutex>

#include "core/mask/params.h"
#include "cuda/launch.cuh"

namespace dropblock::cuda {

// The distributions that were last solved for one Plane (a size of map and of block), for rates
// that only the device knows. The nodes of a network share a few planes and rates. So when a rate
// changes, only the first node with each plane and rate has to solve.
struct alignas(128) DistributionCache {
  static constexpr uint32_t kRates = 16;

  // A tag holds the plane's serial number in its high half, and the rate's bits in its low half.
  unsigned long long tags[kRates];
  StartDistribution distributions[kRates];
  uint32_t stored;  // the number of entries ever stored; a new entry replaces the oldest
};

// The counters with which the thread blocks of DrawAndPass divide their work, and learn that the
// mask is complete.
struct Handover {
  // The high half counts the launches so far. The low half counts the thread blocks that have
  // started in the current launch.
  unsigned long long tickets;
  // The number of launches that have finished drawing. Waiting thread blocks poll it, so it has a
  // cache line to itself.
  alignas(128) uint32_t drawn;
};

// The device memory of one stream. Calls on one stream never overlap, and each call leaves the
// memory ready for the next. So no call needs a kernel to clear it.
class Workspace {
 public:
  struct Slot {
    DistributionCache* cache;
    uint32_t serial;
  };

  static Workspace& Of(int device, cudaStream_t stream) {
    static std::mutex mutex;
    // The workspaces are never freed, because MXNet's threads may still launch kernels while static
    // objects are being destroyed.
    static auto& all = *new std::map<std::pair<int, cudaStream_t>, Workspace>;
    const std::lock_guard<std::mutex> lock(mutex);
    return all.try_emplace({device, stream}, stream).first->second;
  }

  explicit Workspace(cudaStream_t stream) {
    Check(cudaMalloc(&memory_, sizeof(Memory)));
    Check(cudaMemsetAsync(memory_, 0, sizeof(Memory), stream));
  }

  // Returns the total that IsLastToCount adds to. The total is zero between calls.
  unsigned long long* KeptTotal() const { return &memory_->total; }

  Handover* MaskHandover() const { return &memory_->handover; }

  // Returns the cache of distributions for a plane. A new plane takes over the oldest plane's
  // cache. It gets a new serial number, so that the old entries do not match its tags.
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
  static constexpr uint32_t kSlots = 56;  // This many caches take about 128 KB.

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

// The search that SolveGamma needs, run by all lanes of a warp together. In each round every lane
// tries one candidate, which settles five bits of the result.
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

// Fills `distribution` for this plane and rate, and returns whether the cache held it. All lanes of
// a warp must call this together. If the cache lacks the distribution, each thread block solves it
// for itself, because waiting for a thread block that is not running yet would hang.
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

// Adds a distribution to the slot's cache. Only one thread may call this, and only once all thread
// blocks of the kernel have finished reading the cache.
__device__ __forceinline__ void StoreDistribution(const Workspace::Slot& slot, float rate,
                                                  const StartDistribution& distribution) {
  const uint32_t index = slot.cache->stored++ % DistributionCache::kRates;
  slot.cache->tags[index] = TagOf(slot, rate);
  slot.cache->distributions[index] = distribution;
}

// Adds a thread block's `kept` cells to the total. One thread in each of `counting` thread blocks
// must call this. The last call returns true, puts the whole sum into `kept`, and resets the total.
__device__ __forceinline__ bool IsLastToCount(unsigned long long* total, uint32_t counting,
                                              uint32_t& kept) {
  // One atomic addition counts the thread blocks in the total's high half, and the kept cells in
  // its low half.
  const unsigned long long before = atomicAdd(total, 1ull << 32 | kept);
  if (before >> 32 != counting - 1) return false;
  *total = 0;
  kept += uint32_t(before);
  return true;
}

}  // namespace dropblock::cuda
