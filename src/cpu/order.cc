#include "cpu/order.h"

#include <stdexcept>
#include <string>
#include <utility>

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace dropblock::cpu {
namespace {

// Returns the channel block that the forward pass stored in the state. The value is checked,
// because a state arrives as an input array that could hold anything, and the channel block decides
// which addresses are read.
uint32_t StoredChannelBlock(const MaskState& state, CellOrder order) {
  const uint64_t block = state.ChannelBlock();
  if (block == 0 || state.cells / order.plane_cells % block) {
    throw std::invalid_argument(
        "state must come from a forward call on this shape, but has a channel block of " +
        std::to_string(block));
  }
  return block;
}

}  // namespace

void TransposeBits(const uint32_t* from, uint32_t* to, uint32_t cells, uint32_t channels,
                   uint32_t plane_cells) {
  const auto transpose = [&](uint32_t begin, uint32_t end) {
    ChosenKernels().transpose({reinterpret_cast<const uint8_t*>(from), to, channels, plane_cells,
                               begin / channels, end / channels});
  };
  SplitCells(cells, transpose, uint64_t{32} * channels);
}

std::shared_ptr<float[]> CopyInOrder(const float* plain, uint32_t cells, CellOrder order) {
  const std::shared_ptr<float[]> copy(new float[cells]);
  const size_t block = order.channel_block, plane = order.plane_cells, size = block * plane;
  SplitCells(cells, [&](size_t begin, size_t end) {
    for (size_t first = CeilDiv(begin, size) * size; first < end; first += size) {
      for (size_t cell = 0; cell < plane; ++cell) {
        for (size_t channel = 0; channel < block; ++channel) {
          copy[first + cell * block + channel] = plain[first + channel * plane + cell];
        }
      }
    }
  });
  return copy;
}

MaskInOrder::MaskInOrder(const MaskState& state, StateSource source, CellOrder order,
                         bool identity_has_mask)
    : order_(order) {
  const bool is_forward = source != StateSource::kStored;
  if (source == StateSource::kNone) state.Scales()[0] = kIdentity;
  if (is_forward) state.ChannelBlock() = order.channel_block;
  if (state.IsIdentity() && !identity_has_mask) return;
  words_ = state.mask;
  const uint32_t stored = is_forward ? 1 : StoredChannelBlock(state, order);
  if (stored == order.channel_block) return;

  const auto allocate = [&](std::unique_ptr<uint32_t[]>& copy) {
    // The two extra words let TransposeBits read 8 bytes past the end.
    copy.reset(new uint32_t[MaskState::MaskWords(state.cells) + 2]);
    return copy.get();
  };
  if (is_forward) {
    plain_ = static_cast<uint32_t*>(
        memcpy(allocate(plain_copy_), state.mask, MaskState::MaskBytes(state.cells)));
    return;
  }
  if (stored > 1) {
    words_ = allocate(plain_copy_);
    TransposeBits(state.mask, words_, state.cells, order.plane_cells, stored);
  }
  if (order.channel_block > 1) plain_ = std::exchange(words_, allocate(ordered_copy_));
}

void MaskInOrder::Finish(uint32_t begin, uint32_t end) const {
  if (!plain_) return;
  const uint32_t block = order_.channel_block;
  ChosenKernels().transpose({reinterpret_cast<const uint8_t*>(plain_), words_, block,
                             order_.plane_cells, begin / block, end / block});
}

}  // namespace dropblock::cpu
