// Transposes a square of 32x32 bits. This step turns a channels-first mask into a channels-last
// mask.
#pragma once

#include "core/arithmetic.h"

namespace dropblock {

// Swaps bit j of row i with bit i of row j. `Row` is a 32-bit word, or a vector of them.
template <typename Row>
DROPBLOCK_INLINE void TransposeSquare(Row (&rows)[32]) {
  DROPBLOCK_UNROLL
  for (int step = 0; step < 5; ++step) {
    const int size = 16 >> step;
    const uint32_t low = ~0u / ((1u << size) + 1);  // the lower `size` of each 2 * `size` bits
    DROPBLOCK_UNROLL
    for (int i = 0; i < 32; ++i) {
      if (i & size) continue;
      const Row a = rows[i], b = rows[i + size];
      rows[i] = (a & low) | (b << size & ~low);
      rows[i + size] = (a >> size & low) | (b & ~low);
    }
  }
}

}  // namespace dropblock
