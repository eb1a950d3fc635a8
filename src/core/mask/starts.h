// Decides which positions of a chunk start a block. StartDistribution explains chunks and darts.
// These rules are part of the stored mask format (docs/mask-format.md).
#pragma once

#include "core/mask/geometry.h"
#include "core/philox.h"

namespace dropblock {

// A chunk's first Philox output holds fewer darts, because its first word decides the number of
// darts.
constexpr uint32_t kDartsInFirstOutput = 6;
constexpr uint32_t kDartsPerOutput = 8;

// The source of the random words for one chunk of one sample. It yields four words at a time.
struct ChunkSource {
  uint64_t key, stream;
  uint32_t chunk;

  DROPBLOCK_INLINE PhiloxWords WordsAt(uint32_t index) const {
    return Philox({chunk, index, uint32_t(stream), uint32_t(stream >> 32)}, key);
  }
};

// Compares 32 random numbers with one threshold at once, a binary digit at a time from the top. Bit
// i of each word belongs to number i. Most of the comparisons are decided after a few digits.
struct Comparison {
  uint32_t below = 0, undecided = ~0u;

  // `digits` holds the next digit of each number. The top bit of `threshold` is the threshold's
  // next digit.
  DROPBLOCK_INLINE void Feed(uint32_t digits, uint32_t threshold) {
    const uint32_t one = 0 - (threshold >> 31);
    below |= undecided & ~digits & one;
    undecided &= ~(digits ^ one);
  }

  DROPBLOCK_INLINE void Feed(PhiloxWords words, uint32_t threshold) {
    Feed(words.x, threshold);
    Feed(words.y, threshold << 1);
    Feed(words.z, threshold << 2);
    Feed(words.w, threshold << 3);
  }
};

// Applies the dense rule. Returns a word whose bit i is set if the chunk's position i starts a
// block.
DROPBLOCK_INLINE uint32_t DenseStarts(const ChunkSource& source, uint32_t threshold) {
  Comparison comparison;
  for (uint32_t index = 0; threshold && comparison.undecided; ++index, threshold <<= 4) {
    comparison.Feed(source.WordsAt(index), threshold);
  }
  return comparison.below;
}

// Applies the sparse rule, and calls `visit(position)` for each dart of a chunk. A sample's last
// chunk may reach past the sample's last position, and the caller must discard the darts that land
// there.
template <typename Visit>
DROPBLOCK_INLINE void ForEachDart(const StartDistribution& distribution, const ChunkSource& source,
                                  Visit visit) {
  const uint32_t first = source.chunk << distribution.chunk_bits;
  PhiloxWords darts = source.WordsAt(0);
  const uint32_t count = darts.x, within = (1u << distribution.chunk_bits) - 1;
  darts = {darts.y, darts.z, darts.w, 0};
  for (uint32_t i = 0; i < kMaxDarts && count < distribution.tails[i]; ++i) {
    if (i % kDartsPerOutput == kDartsInFirstOutput) darts = source.WordsAt(i / kDartsPerOutput + 1);
    visit(first + (darts.x & within));
    darts = {darts.x >> 16 | darts.y << 16, darts.y >> 16 | darts.z << 16,
             darts.z >> 16 | darts.w << 16, darts.w >> 16};
  }
}

// Applies the rule for a fixed count of blocks. Returns the position of a sample's block number
// `block`, given that block's random word. The last chunk may hold more blocks than the sample has.
// For those extra blocks, the result lies past the sample's last position.
DROPBLOCK_INLINE uint32_t CountedStart(const Geometry& geometry, uint32_t block, uint32_t word) {
  const uint32_t plane = Min(geometry.count.Divide(block), geometry.axes[0].positions.value);
  return plane * geometry.plane_positions + HighProduct(word, geometry.plane_positions);
}

}  // namespace dropblock
