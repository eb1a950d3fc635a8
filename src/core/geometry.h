// Where block positions lie in memory, for every rank, layout and choice of shared axes.
#pragma once

#include "core/law.h"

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

  // Channels that come last, each with a mask of its own, are painted as if they came first. In
  // place, every cell of a block would be a write, and every tile would draw from every channel.
  bool IsPaintedTransposed() const {
    return channels_last && !channel.shared && channel.extent > 1 && PlaneCells() > 1;
  }
};

// Blocks of at most this many cells never need scratch space for their overlap.
constexpr uint32_t kDeepOverlap = 4096;

// `count` items that lie `stride` cells apart.
struct Steps {
  uint32_t count = 1, stride = 0;
};

// The mask as it is painted: a row of equal units, each drawn from one random stream. Units are
// samples, or planes when all channels of a channels-first tensor share a mask. Any other shared
// axis is a block that spans the axis. Within a unit, cells rise with positions.
struct Geometry {
  uint32_t cells;
  Divisor unit_cells;
  uint32_t unit_positions;
  Divisor units_per_stream;
  uint64_t first_stream;

  // Channel, depth, height and width.
  struct {
    Divisor stride;
    uint32_t positions;
  } axes[4];

  // The same, boiled down for CellOf. The next position is `position_stride` cells on, and each
  // wrap into an axis further out adds `carry` cells. Wraps that add nothing are left out.
  uint32_t position_stride;
  uint32_t wrap_count;
  struct {
    Divisor period;  // in positions, or in wraps of the previous kind
    uint32_t carry;
  } wraps[3];

  Steps block[4];  // a block is one cell repeated by these loops, innermost first
  uint32_t reach;  // from a block's first cell to its last

  DROPBLOCK_INLINE uint64_t StreamOf(uint32_t unit) const {
    return first_stream + units_per_stream.Divide(unit);
  }

  // The first cell, within its unit, of the block at `position`. `count` is `wrap_count`, which a
  // caller may have made a constant.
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

  // How many of a unit's positions have their first cell before `cell`.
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
