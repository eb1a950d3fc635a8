// Where block positions lie in memory, for every rank, layout and choice of shared axes.
#pragma once

#include "core/mask/start_distribution.h"

namespace dropblock {

// A tensor as the caller sees it. Maps of fewer than three dimensions are padded with leading 1s.
struct Tensor {
  struct Axis {
    uint32_t extent = 1;
    uint32_t block = 1;  // at most `extent`
    bool shared = false;
  };
  Axis batch, channel, spatial[3];
  bool channels_last = false;

  uint32_t PlaneCells() const { return spatial[0].extent * spatial[1].extent * spatial[2].extent; }
  uint32_t Cells() const { return batch.extent * channel.extent * PlaneCells(); }

  // The most blocks that can cover one cell.
  uint32_t MostOverlap() const {
    uint32_t overlap = 1;
    for (const Axis& axis : spatial) {
      if (!axis.shared) overlap *= Min(axis.block, axis.extent - axis.block + 1);
    }
    return overlap;
  }

  // A channels-last mask that differs by channel is drawn channels first, and then transposed.
  // Drawn in place, a block's cells would lie in as many words, and each tile would need the random
  // numbers of every channel.
  bool IsDrawnTransposed() const {
    return channels_last && !channel.shared && channel.extent > 1 && PlaneCells() > 1;
  }
};

// Where more blocks than this can cover one cell, the GPU may need scratch space (see
// cuda/draw/dilate.cuh).
constexpr uint32_t kDeepOverlap = 4096;

// `count` items that lie `stride` cells apart.
struct Repeats {
  uint32_t count = 1, stride = 0;
};

// The mask as it is drawn: a row of equal segments, each from one random stream. A segment is a
// sample, or a plane if all channels of a channels-first tensor share a mask. Any other shared axis
// is treated as a block that spans the axis. Within a segment, a block at a later position starts
// at a later cell.
struct Geometry {
  uint32_t cells;
  Divisor segment_cells;
  uint32_t segment_positions;
  Divisor segments_per_stream;
  uint64_t first_stream;

  // Channel, depth, height and width.
  struct {
    Divisor stride;
    uint32_t positions;
  } axes[4];

  // The axes again, in the form that makes CellOf fast. Consecutive positions are `position_stride`
  // cells apart. Where they wrap into the next row, slice or channel, `carry` more cells are
  // skipped. Wraps that skip nothing are left out.
  uint32_t position_stride;
  uint32_t wrap_count;
  struct {
    Divisor period;  // in positions, or in wraps of the previous kind
    uint32_t carry;
  } wraps[3];

  Repeats block[4];  // a block is one cell repeated by these loops, innermost first
  uint32_t reach;    // the distance in memory from a block's first cell to its last

  DROPBLOCK_INLINE uint64_t StreamOf(uint32_t segment) const {
    return first_stream + segments_per_stream.Divide(segment);
  }

  // The first cell, within its segment, of the block at `position`. `count` must be `wrap_count`; a
  // caller passes a constant to get a loop without branches.
  DROPBLOCK_INLINE uint32_t CellOf(uint32_t position, uint32_t count) const {
    uint32_t cell = position * position_stride;
    DROPBLOCK_UNROLL
    for (uint32_t i = 0; i < 3; ++i) {
      if (i == count) break;
      position = wraps[i].period.Divide(position);
      cell += position * wraps[i].carry;
    }
    return cell;
  }

  // How many of a segment's positions have their first cell before `cell`.
  DROPBLOCK_INLINE uint32_t PositionsBefore(uint32_t cell) const {
    uint32_t before = 0;
    bool inside = true;
    DROPBLOCK_UNROLL
    for (const auto& axis : axes) {
      const uint32_t index = axis.stride.Divide(cell);
      cell -= index * axis.stride.value;
      before = before * axis.positions + (inside ? Min(index, axis.positions) : 0);
      inside = inside && index < axis.positions;
    }
    return before + (inside && cell > 0);
  }
};

// The tensor must hold at least one cell, and fewer than 2^31.
Geometry MakeGeometry(const Tensor& tensor, uint64_t sample_offset);
Plane MakePlane(const Tensor& tensor, bool calibrate);

}  // namespace dropblock
