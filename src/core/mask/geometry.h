// Where block positions lie in memory, for every rank, layout and choice of shared axes.
#pragma once

#include "core/mask/start_distribution.h"

namespace dropblock {

// Where a block may lie: wholly in the map, with its centre in it, or anywhere that touches it.
enum class Edges { kInside, kCentered, kUniform };

// A tensor as the caller sees it. Maps of fewer than three dimensions are padded with leading 1s.
struct Tensor {
  struct Axis {
    uint32_t extent = 1;
    uint32_t block = 1;  // at most `extent`
    bool shared = false;
  };
  Axis batch, channel, spatial[3];
  bool channels_last = false;
  Edges edges = Edges::kInside;
  uint32_t count = 0;  // of the blocks on each plane, or 0 where a rate decides

  uint32_t PlaneCells() const { return spatial[0].extent * spatial[1].extent * spatial[2].extent; }
  uint32_t Cells() const { return batch.extent * channel.extent * PlaneCells(); }

  // The places for a block on one plane, and the planes of one sample, that have masks of their
  // own.
  uint64_t PlanePositions() const;
  uint32_t Planes() const { return channel.shared ? 1 : channel.extent; }

  bool Overhangs() const;
  // Whether thousands of blocks may cover one cell. Blocks that overhang never do: they reach every
  // cell about as often, so any rate is met with few.
  bool OverlapsDeeply() const;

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
// at a later cell, unless it overhangs.
struct Geometry {
  uint32_t cells;
  Divisor segment_cells;
  uint32_t segment_positions;
  Divisor segments_per_stream;
  uint64_t first_stream;

  // As in Tensor.
  Divisor count;
  uint32_t plane_positions;
  bool overhangs;

  // Channel, depth, height and width.
  struct Axis {
    Divisor stride, positions;
    uint32_t extent, block;
    uint32_t overhang;  // how many cells before the map the block at position 0 begins
  } axes[4];

  // The axes again, in the form that makes CellOf fast, for blocks that do not overhang.
  // Consecutive positions are `position_stride` cells apart. Where they wrap into the next row,
  // slice or channel, `carry` more cells are skipped. Wraps that skip nothing are left out.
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
      before = before * axis.positions.value + (inside ? Min(index, axis.positions.value) : 0);
      inside = inside && index < axis.positions.value;
    }
    return before + (inside && cell > 0);
  }

  // For blocks that overhang: a position at or before all those that reach `cell` or a later one.
  // With `upper`, one at or after all those that reach `cell` or an earlier one.
  DROPBLOCK_INLINE uint32_t BoundOfPositions(uint32_t cell, bool upper) const {
    uint32_t bound = 0;
    bool narrows = true;  // until an axis along which a block spans several cells
    DROPBLOCK_UNROLL
    for (const auto& axis : axes) {
      const uint32_t index = axis.stride.Divide(cell), last = axis.positions.value - 1;
      cell -= index * axis.stride.value;
      const uint32_t end = index + axis.overhang + 1;
      const uint32_t near = upper ? Min(end - 1, last) : end - Min(end, axis.block);
      bound = bound * axis.positions.value + (narrows ? near : upper ? last : 0);
      narrows = narrows && axis.block == 1;
    }
    return bound;
  }
};

// The tensor must hold at least one cell. Its cells, its counted blocks and a sample's positions
// must each be fewer than 2^31.
Geometry MakeGeometry(const Tensor& tensor, uint64_t sample_offset);
Plane MakePlane(const Tensor& tensor, bool calibrate);

}  // namespace dropblock
