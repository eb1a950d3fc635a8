// Philox4x32-10: Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3".
#pragma once

#include "core/arithmetic.h"

namespace dropblock {

constexpr int kPhiloxRounds = 10;
constexpr uint32_t kPhiloxMultiplierX = 0xD2511F53, kPhiloxMultiplierZ = 0xCD9E8D57;
constexpr uint32_t kPhiloxKeyStepLow = 0x9E3779B9, kPhiloxKeyStepHigh = 0xBB67AE85;

struct PhiloxWords {
  uint32_t x, y, z, w;
};

DROPBLOCK_INLINE PhiloxWords Philox(PhiloxWords counter, uint64_t key) {
  uint32_t low = uint32_t(key), high = uint32_t(key >> 32);
  DROPBLOCK_UNROLL
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const auto [x, y, z, w] = counter;
    counter = {HighProduct(kPhiloxMultiplierZ, z) ^ y ^ low, kPhiloxMultiplierZ * z,
               HighProduct(kPhiloxMultiplierX, x) ^ w ^ high, kPhiloxMultiplierX * x};
    low += kPhiloxKeyStepLow;
    high += kPhiloxKeyStepHigh;
  }
  return counter;
}

}  // namespace dropblock
