// Puts a mask's bits into the order in which the data's cells lie. Moving one bit for each cell
// costs far less than moving the data would.
#pragma once

#include <memory>

#include "core/apply/params.h"

namespace dropblock::cpu {

// Sets to[sample][cell][channel] = from[sample][channel][cell], for `cells` bits in all. `from`
// must be readable for 8 bytes past its end.
void TransposeBits(const uint32_t* from, uint32_t* to, uint32_t cells, uint32_t channels,
                   uint32_t plane_cells);

// Returns a copy of float32 data, rearranged from the plain order of its shape into `order`. An
// addition needs this when its other operand lies in `order`.
std::shared_ptr<float[]> CopyInOrder(const float* plain, uint32_t cells, CellOrder order);

// The mask that a pass reads, with its bits in the same order as the pass's data. The constructor
// only prepares the move into that order. Each thread of the pass then calls Finish on its own
// cells, so that the threads need not be woken once for the move and again for the pass.
class MaskInOrder {
 public:
  MaskInOrder() = default;  // This mask keeps every cell.
  // A forward pass rearranges the state's own mask into `order`. A backward pass leaves the state
  // as it is, and reads a rearranged copy if the gradient lies in another order than the data did.
  //
  // The mask of an identity state is normally ignored. A fused backward pass sets
  // `identity_has_mask` if the forward pass has stored the activation's bits in that mask.
  MaskInOrder(const MaskState& state, StateSource source, CellOrder order,
              bool identity_has_mask = false);

  // Each thread's range of cells must begin at a multiple of this number.
  static uint64_t Granule(CellOrder order) { return uint64_t{32} * order.channel_block; }

  // Returns the mask's bits, or null to keep every cell. A cell's bit may be read only after Finish
  // has been called on a range that holds the cell.
  const uint8_t* Bits() const { return reinterpret_cast<const uint8_t*>(words_); }
  void Finish(uint32_t begin, uint32_t end) const;

 private:
  CellOrder order_;
  uint32_t* words_ = nullptr;
  // The mask in plain order, from which Finish fills `words_`. It is null if no bit has to move.
  const uint32_t* plain_ = nullptr;
  std::unique_ptr<uint32_t[]> plain_copy_, ordered_copy_;
};

}  // namespace dropblock::cpu
