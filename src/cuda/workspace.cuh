// Device memory that one stream's calls pass on to each other, and solving a rate on the device.
#pragma once

#include <map>
#include <mutex>

#include "cuda/launch.cuh"

namespace dropblock::cuda {

// The laws last solved for one plane. The layers of a network share a few planes and rates, so
// when a schedule moves, only the first layer of each kind has to solve.
struct alignas(128) Solved {
  static constexpr uint32_t kRates = 16;

  unsigned long long tags[kRates];  // the plane's serial number and the rate's bits
  Law laws[kRates];
  uint32_t stored;  // so far; the oldest makes room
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

  // Remembers the most recent planes.
  Slot SlotFor(const Plane& plane) {
    uint32_t index = 0;
    while (index < kSlots && memcmp(&owners_[index].plane, &plane, sizeof(plane)) != 0) ++index;
    if (index == kSlots) {
      index = ++last_serial_ % kSlots;
      owners_[index] = {plane, last_serial_};
    }
    return {&memory_->solved[index], owners_[index].serial};
  }

 private:
  static constexpr uint32_t kSlots = 56;  // which makes 128 KB

  struct Memory {
    unsigned long long tally;
    Solved solved[kSlots];
  }* memory_;

  struct {
    Plane plane;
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
  const uint32_t known =
      __ballot_sync(~0u, slot.solved->tags[threadIdx.x % Solved::kRates] == TagOf(slot, rate));
  if (known) {
    const auto* words = reinterpret_cast<const uint32_t*>(slot.solved->laws + LowestSetBit(known));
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

// For one thread, once no block of the kernel reads the slot any more.
__device__ __forceinline__ void StoreLaw(const Workspace::Slot& slot, float rate, const Law& law) {
  const uint32_t index = slot.solved->stored++ % Solved::kRates;
  slot.solved->tags[index] = TagOf(slot, rate);
  slot.solved->laws[index] = law;
}

// For one thread of each block: adds the block's `kept` cells to the tally. In the last block to
// get here it returns true, with the sum in `kept`.
__device__ __forceinline__ bool IsLastToCount(unsigned long long* tally, uint32_t& kept) {
  // One atomic counts the blocks in its high half and the kept cells in its low half.
  const unsigned long long before = atomicAdd(tally, 1ull << 32 | kept);
  if (before >> 32 != gridDim.x - 1) return false;
  *tally = 0;
  kept += uint32_t(before);
  return true;
}

}  // namespace dropblock::cuda
