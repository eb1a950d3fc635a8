// Device memory that one stream's calls pass on to each other, and solving a rate on the device.
#pragma once

#include <map>
#include <mutex>

#include "cuda/launch.cuh"

namespace dropblock::cuda {

// The law last solved for one plane. A rate in an array rarely changes between calls.
struct alignas(128) Solved {
  Law law;
  unsigned long long tag;  // the plane's serial number and the rate's bits
};

// Calls on one stream never overlap, so they share this without a kernel to clear it.
class Workspace {
 public:
  struct Slot {
    Solved* solved;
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

  // Zero between calls.
  unsigned long long* Tally() const { return &memory_->tally; }

  // Remembers the most recent planes. `site` tells apart layers with equal planes and unequal
  // rates.
  Slot SlotFor(const Plane& plane, const void* site) {
    uint32_t index = 0;
    while (index < kSlots && (owners_[index].site != site ||
                              memcmp(&owners_[index].plane, &plane, sizeof(plane)) != 0)) {
      ++index;
    }
    if (index == kSlots) {
      index = ++last_serial_ % kSlots;
      owners_[index] = {plane, site, last_serial_};
    }
    return {&memory_->solved[index], owners_[index].serial};
  }

 private:
  static constexpr uint32_t kSlots = 256;  // ResNet-200 takes 156 layers

  struct Memory {
    unsigned long long tally;
    Solved solved[kSlots];
  }* memory_;

  struct {
    Plane plane;
    const void* site;
    uint32_t serial;
  } owners_[kSlots] = {};
  uint32_t last_serial_ = 0;
};

// Each lane of a warp tries one candidate a round, which settles five bits.
struct SearchTogether {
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

// For a whole warp. Returns whether the slot held the law. If not, every block solves for itself:
// waiting for one block to do it would hang wherever that block is not running.
__device__ __forceinline__ bool FindLaw(const Workspace::Slot& slot, const Plane& plane, float rate,
                                        Law* law) {
  const bool known = slot.solved->tag == TagOf(slot, rate);
  if (known) {
    const auto* words = reinterpret_cast<const uint32_t*>(&slot.solved->law);
    for (uint32_t i = threadIdx.x % 32; i < sizeof(Law) / 4; i += 32) {
      reinterpret_cast<uint32_t*>(law)[i] = words[i];
    }
  } else {
    const float chance = StartChance(plane, rate, SearchTogether());
    if (threadIdx.x % 32 == 0) FillLaw(chance, law);
  }
  __syncwarp();
  return known;
}

}  // namespace dropblock::cuda
