// Turns a channels-first mask into a channels-last one.
#pragma once

#include "core/mask/params.h"
#include "core/mask/transpose.h"
#include "cuda/launch.cuh"

namespace dropblock::cuda {

// A thread holds a whole 32x32 square of bits, so there are few threads. Small thread blocks
// spread them evenly over the multiprocessors.
constexpr uint32_t kTransposeThreads = 64;

// The division of a transposition into tasks, one for each thread. A task is a group of 32 channels
// by a group of 32 cells, in one sample. Loads coalesce along cells, and stores along channels. So
// tasks are numbered first along a few groups of channels (`near_groups`), then along the cells
// (`cell_groups`), and then along the remaining channels (`far_groups`).
struct Transposition {
  uint32_t channels, plane_cells;
  Divisor near_groups, cell_groups, far_groups;
  uint32_t tasks;

  explicit Transposition(const Tensor& tensor)
      : channels(tensor.channel.extent), plane_cells(tensor.PlaneCells()) {
    const uint32_t groups = CeilDiv(channels, 32u);
    near_groups = Divisor(Min(groups, 8u));  // eight words fill a sector of memory
    cell_groups = Divisor(CeilDiv(plane_cells, 32u));
    far_groups = Divisor(CeilDiv(groups, near_groups.value));
    tasks = tensor.batch.extent * far_groups.value * cell_groups.value * near_groups.value;
  }

  // Whether each task writes whole words. If not, tasks OR their bits into words that they share,
  // so the mask must be cleared first.
  bool FillsWords() const { return channels % 32 == 0; }
};

// ORs pieces of up to 32 bits into a mask. The pieces must come in rising order of their cells. All
// pieces that fall into one word are collected, and written with one atomic operation.
struct PieceWriter {
  uint32_t* mask;
  uint32_t word = 0;
  uint64_t pending = 0;

  __device__ __forceinline__ void Put(uint32_t cell, uint32_t bits) {
    if (cell / 32 != word) {
      if (uint32_t(pending)) atomicOr(mask + word, uint32_t(pending));
      pending >>= 32;
      if (cell / 32 != word + 1 && pending)
        atomicOr(mask + word + 1, uint32_t(pending)), pending = 0;
      word = cell / 32;
    }
    pending |= uint64_t{bits} << cell % 32;
  }

  __device__ __forceinline__ void Flush() { Put(~0u, 0); }
};

// Sets state.mask[sample][cell][channel] = from[sample][channel][cell], for bits.
template <bool kFillsWords>
__global__ void __launch_bounds__(kTransposeThreads)
    Transpose(Transposition shape, const uint32_t* from, MaskState state) {
  LetNextStart();
  const uint32_t task = blockIdx.x * kTransposeThreads + threadIdx.x;
  const uint32_t strip = shape.near_groups.Divide(task), band = shape.cell_groups.Divide(strip);
  const uint32_t sample = shape.far_groups.Divide(band);
  const uint32_t channel =
      32 * (task + (band - sample * shape.far_groups.value - strip) * shape.near_groups.value);
  const uint32_t cell = 32 * (strip - band * shape.cell_groups.value);
  const uint32_t channels = shape.channels - channel, cells = min(shape.plane_cells - cell, 32u);
  AwaitPrevious();
  if (task >= shape.tasks || channel >= shape.channels || state.IsIdentity()) return;

  uint32_t rows[32];
  const uint32_t source = (sample * shape.channels + channel) * shape.plane_cells + cell;
#pragma unroll
  for (uint32_t i = 0; i < 32; ++i) {
    const uint32_t at = source + i * shape.plane_cells;
    const bool exists = kFillsWords || i < channels;
    const uint32_t* word = from + at / 32;
    rows[i] =
        __funnelshift_r(exists ? word[0] : 0, exists && at % 32 + cells > 32 ? word[1] : 0, at);
  }
  TransposeSquare(rows);

  const uint32_t target = (sample * shape.plane_cells + cell) * shape.channels + channel;
  PieceWriter writer{state.mask};
#pragma unroll
  for (uint32_t i = 0; i < 32; ++i) {
    if (i >= cells) continue;
    if (kFillsWords) {
      state.mask[target / 32 + i * (shape.channels / 32)] = rows[i];
    } else {
      writer.Put(target + i * shape.channels, rows[i]);
    }
  }
  if (!kFillsWords) writer.Flush();
  if (kFillsWords && task == 0) {
    for (uint32_t i = state.cells / 32; i < MaskState::MaskWords(state.cells); ++i)
      state.mask[i] = 0;
  }
}

}  // namespace dropblock::cuda
