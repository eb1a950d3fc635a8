#include "cpu/order.h"

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace dropblock::cpu {

void TransposeBits(const uint32_t* from, uint32_t* to, uint32_t cells, uint32_t channels,
                   uint32_t plane_cells) {
  const uint32_t places = cells / channels, size = CeilDiv(places, 32 * ThreadsFor(cells)) * 32;
  const Kernels& kernels = ChosenKernels();
  InParallel(CeilDiv(places, size), [&](uint32_t part) {
    kernels.transpose({reinterpret_cast<const uint8_t*>(from), to, channels, plane_cells,
                       part * size, Min(places, (part + 1) * size)});
  });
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

void SettleState(const MaskState& state, StateSource source, CellOrder order) {
  if (source == StateSource::kNone) state.Scales()[0] = kIdentity;
  if (!state.IsIdentity() && order.channel_block > 1) {
    state.ChannelBlock() = 1;
    memcpy(state.mask, MaskInOrder(state, order).Bits(), 4 * size_t{CeilDiv(state.cells, 32u)});
  }
  state.ChannelBlock() = order.channel_block;
}

MaskInOrder::MaskInOrder(const MaskState& state, CellOrder order) : words_(state.mask) {
  const uint64_t stored = state.ChannelBlock();
  if (stored == order.channel_block) return;
  if (stored > 1) Transpose(state.cells, order.plane_cells, stored);
  if (order.channel_block > 1) Transpose(state.cells, order.channel_block, order.plane_cells);
}

void MaskInOrder::Transpose(uint32_t cells, uint32_t channels, uint32_t plane_cells) {
  std::unique_ptr<uint32_t[]> result(new uint32_t[MaskState::MaskWords(cells) + 2]);
  TransposeBits(words_, result.get(), cells, channels, plane_cells);
  copy_ = std::move(result);
  words_ = copy_.get();
}

}  // namespace dropblock::cpu
