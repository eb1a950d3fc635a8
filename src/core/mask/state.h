// A state is a finished mask together with its scales, the factors for the kept cells. Drawing
// fills the state, and applying reads it. It is all that the forward pass keeps for the backward
// pass.
#pragma once

#include <cstddef>

#include "core/arithmetic.h"

namespace dropblock {

// If a state's first scale is kIdentity, or any other negative number, the call dropped and scaled
// nothing. The other scales are then unset, and so is the mask, unless a fused pass has stored its
// activation's bits there (see FusedForwardParams).
constexpr double kIdentity = -1;

// Points to the memory of a state, which holds three things in turn: the packed mask (1 for kept,
// zero-padded to a multiple of 16 bytes), a scale for each group of cells, and a number that gives
// the order of the mask's bits. A group is a sample, or the whole tensor.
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
  // Returns the order of the mask's bits, as a CellOrder::channel_block. Only the CPU uses this
  // number, because a GPU always keeps the order of the shape.
  uint64_t& ChannelBlock() const { return *reinterpret_cast<uint64_t*>(Scales() + Groups()); }
  DROPBLOCK_INLINE bool IsIdentity() const { return Scales()[0] < 0; }
  DROPBLOCK_INLINE bool HasOneScale() const { return group_cells.value == cells; }
  DROPBLOCK_INLINE uint32_t Groups() const { return group_cells.Divide(cells); }
};

enum class Normalize { kBatch, kSample, kExpected, kNone };

// Returns the scale for a group of `cells` cells, of which the mask keeps `kept`.
DROPBLOCK_INLINE double ScaleOf(Normalize normalize, double rate, uint32_t cells, uint32_t kept) {
  if (normalize == Normalize::kNone) return 1;
  if (normalize == Normalize::kExpected) return rate < 1 ? 1 / (1 - rate) : 0;
  return kept ? double(cells) / kept : 0;
}

// Returns the bits of mask word number `word` that stand for the cells from `begin` up to, but not
// including, `end`. The word must overlap that range.
DROPBLOCK_INLINE uint32_t BitsInRange(uint32_t word, uint32_t begin, uint32_t end) {
  const uint32_t first = 32 * word;
  return LowBits(end - first) & ~LowBits(begin - Min(begin, first));
}

}  // namespace dropblock
