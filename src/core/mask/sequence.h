// The random keys of a seeded layer, which draws a sequence of masks with a new key for each call.
// They are part of the stored mask format (docs/mask-format.md).
#pragma once

#include "core/philox.h"

namespace dropblock {

DROPBLOCK_INLINE uint64_t SequenceKey(uint64_t seed, uint64_t call, uint32_t replica,
                                      uint32_t rank) {
  const PhiloxWords words = Philox({uint32_t(call), uint32_t(call >> 32), replica, rank}, seed);
  return uint64_t{words.y} << 32 | words.x;
}

// A place in a sequence of masks. The input that `use_counter` adds to a node holds it as bytes,
// lowest first, with each byte in an element of its own. Unlike an integer array, that form
// survives casting a network to float16.
struct SequenceCounter {
  static constexpr int kBytes = 8, kCallBytes = 6;

  uint64_t bits;

  // Returns what element `index` of the array contributes to `bits`.
  DROPBLOCK_INLINE static uint64_t Part(int index, double element) {
    return element >= 0 && element < 256 ? uint64_t(uint32_t(element)) << 8 * index : 0;
  }

  // Returns the value of element `index` after one more call. `index` must be below kCallBytes.
  DROPBLOCK_INLINE float Next(int index) const { return uint8_t((bits + 1) >> 8 * index); }

  // Returns the key at this place. The top two bytes hold the replica's number plus one. If one
  // array was copied to all devices, those bytes are zero, and the device's number is the replica.
  DROPBLOCK_INLINE uint64_t Key(uint64_t seed, uint32_t device, uint32_t rank) const {
    const uint32_t named = bits >> 8 * kCallBytes;
    const uint64_t call = bits & ((uint64_t{1} << 8 * kCallBytes) - 1);
    return SequenceKey(seed, call, named ? named - 1 : device, rank);
  }
};

}  // namespace dropblock
