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

// For a forward pass: leaves a state in `order`, whether it was just filled or is the identity.
void SettleState(const MaskState& state, StateSource source, CellOrder order);

// For a backward pass, whose gradient may lie in another order than the data did.
class MaskInOrder {
 public:
  MaskInOrder() = default;
  MaskInOrder(const MaskState& state, CellOrder order);

  const uint8_t* Bits() const { return reinterpret_cast<const uint8_t*>(words_); }

 private:
  void Transpose(uint32_t cells, uint32_t channels, uint32_t plane_cells);

  const uint32_t* words_ = nullptr;
  std::unique_ptr<uint32_t[]> copy_;
};

}  // namespace dropblock::cpu
