// Puts a mask's bits into the order in which the data's cells lie. Moving one bit for each cell
// costs far less than moving the data would.
#pragma once

#include <memory>

#include "core/apply/params.h"

namespace dropblock::cpu {

// to[sample][cell][channel] = from[sample][channel][cell], for `cells` bits in all. `from` must be
// readable for 8 bytes past its end.
void TransposeBits(const uint32_t* from, uint32_t* to, uint32_t cells, uint32_t channels,
                   uint32_t plane_cells);

// A copy of plain float32 data in `order`, for an addition whose other operand has that.
std::shared_ptr<float[]> CopyInOrder(const float* plain, uint32_t cells, CellOrder order);

// The mask that a pass reads. Its threads each finish their own part, which saves waking them
// twice.
class MaskInOrder {
 public:
  MaskInOrder() = default;  // keeps every cell
  // Forward leaves the state itself in `order`. Backward's gradient may lie in another order than
  // the data did, and then gets a copy. `identity_has_mask` is for that.
  MaskInOrder(const MaskState& state, StateSource source, CellOrder order,
              bool identity_has_mask = false);

  // A thread's part of the cells begins at a multiple of this.
  static uint64_t Granule(CellOrder order) { return uint64_t{32} * order.channel_block; }

  // Null keeps every cell. Only the cells that `Finish` has been called on can be read.
  const uint8_t* Bits() const { return reinterpret_cast<const uint8_t*>(words_); }
  void Finish(uint32_t begin, uint32_t end) const;

 private:
  CellOrder order_;
  uint32_t* words_ = nullptr;
  const uint32_t* plain_ = nullptr;  // set if `words_` are yet to be made from this
  std::unique_ptr<uint32_t[]> plain_copy_, ordered_copy_;
};

}  // namespace dropblock::cpu
