// A finished mask with its scales: what drawing makes, what applying reads, and all that forward
// keeps for backward.
#pragma once

#include <cstddef>

#include "core/arithmetic.h"

namespace dropblock {

// As the first scale, this says that the call changed nothing. The rest of the state is then unset.
// Any negative number means the same.
constexpr double kIdentity = -1;

// The packed mask (1 for kept, zero-padded to 16 bytes), after it a scale for each group of cells,
// and last the order of the mask's bits. A group is a sample, or the whole tensor.
struct MaskState {
  uint32_t* mask;
  uint32_t cells;
  Divisor group_cells;

  static constexpr size_t Bytes(uint32_t cells, uint32_t groups) {
    return MaskBytes(cells) + sizeof(double) * groups + sizeof(uint64_t);
  }
  static constexpr size_t MaskBytes(uint32_t cells) { return 4 * size_t{MaskWords(cells)}; }
  DROPBLOCK_INLINE static constexpr uint32_t MaskWords(uint32_t cells) {
    return 4 * CeilDiv(cells, 128u);
  }
  DROPBLOCK_INLINE double* Scales() const {
    return reinterpret_cast<double*>(mask + MaskWords(cells));
  }
  // As in CellOrder. Only the CPU has other orders than that of the shape, and uses this.
  uint64_t& ChannelBlock() const { return *reinterpret_cast<uint64_t*>(Scales() + Groups()); }
  DROPBLOCK_INLINE bool IsIdentity() const { return Scales()[0] < 0; }
  DROPBLOCK_INLINE bool HasOneScale() const { return group_cells.value == cells; }
  DROPBLOCK_INLINE uint32_t Groups() const { return group_cells.Divide(cells); }
};

enum class Normalize { kBatch, kSample, kExpected, kNone };

// The scale of a group of `cells`, of which the mask keeps `kept`.
DROPBLOCK_INLINE double ScaleOf(Normalize normalize, double rate, uint32_t cells, uint32_t kept) {
  if (normalize == Normalize::kNone) return 1;
  if (normalize == Normalize::kExpected) return rate < 1 ? 1 / (1 - rate) : 0;
  return kept ? double(cells) / kept : 0;
}

// The bits of mask word `word` that stand for cells from `begin` to `end`, which it overlaps.
DROPBLOCK_INLINE uint32_t BitsInRange(uint32_t word, uint32_t begin, uint32_t end) {
  const uint32_t first = 32 * word;
  return LowBits(end - first) & ~LowBits(begin - Min(begin, first));
}

}  // namespace dropblock
