// The keys of a seeded sequence of masks. Part of the stored mask format (docs/mask-format.md).
#pragma once

#include "core/philox.h"

namespace dropblock {

DROPBLOCK_INLINE uint64_t SequenceKey(uint64_t seed, uint64_t call, uint32_t replica,
                                      uint32_t rank) {
  const PhiloxWords words = Philox({uint32_t(call), uint32_t(call >> 32), replica, rank}, seed);
  return uint64_t{words.y} << 32 | words.x;
}

// A place in a sequence, as the input of `use_counter` holds it: as bytes, lowest first, each in an
// element of its own. Unlike an integer array, that survives casting a network to float16.
struct SequenceCounter {
  static constexpr int kBytes = 8, kCallBytes = 6;

  uint64_t bits;

  // What element `index` of the array adds to `bits`.
  DROPBLOCK_INLINE static uint64_t Part(int index, double element) {
    return element >= 0 && element < 256 ? uint64_t(uint32_t(element)) << 8 * index : 0;
  }

  // Element `index`, below kCallBytes, after one more call.
  DROPBLOCK_INLINE float Next(int index) const { return uint8_t((bits + 1) >> 8 * index); }

  // The top bytes hold the replica's number plus one. Where one array was copied to all devices,
  // they are zero, and the device's number serves.
  DROPBLOCK_INLINE uint64_t Key(uint64_t seed, uint32_t device, uint32_t rank) const {
    const uint32_t named = bits >> 8 * kCallBytes;
    const uint64_t call = bits & ((uint64_t{1} << 8 * kCallBytes) - 1);
    return SequenceKey(seed, call, named ? named - 1 : device, rank);
  }
};

}  // namespace dropblock
