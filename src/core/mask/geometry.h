// Maps the positions of blocks to cells in memory, for every rank, layout and choice of shared
// axes.
//
// A cell is one element of the tensor, the map is its spatial axes, and a plane is the map of one
// channel of one sample. A position is a place where a block may start. A block overhangs if it
// reaches past an edge of the map. Along a shared axis, one mask is repeated.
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
  uint32_t count = 0;  // the number of blocks on each plane, or 0 if a rate decides

  uint32_t PlaneCells() const { return spatial[0].extent * spatial[1].extent * spatial[2].extent; }
  uint32_t Cells() const { return batch.extent * channel.extent * PlaneCells(); }

  // Returns the number of positions on one plane. A shared axis has a single position.
  uint64_t PlanePositions() const;
  // Returns the number of planes in one sample that have masks of their own.
  uint32_t Planes() const { return channel.shared ? 1 : channel.extent; }

  bool Overhangs() const;
  // Whether thousands of blocks may cover one cell. That never happens with blocks that overhang:
  // they reach all cells about equally often, so a few blocks per cell meet any rate.
  bool OverlapsDeeply() const;

  // Whether the mask is drawn channels first and then transposed. That is done for a channels-last
  // mask that differs by channel. If such a mask were drawn channels last, each cell of a block
  // could lie in a different word, and each tile (see tile.h) would need the random numbers of
  // every channel.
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

// The layout of the mask as it is drawn: a row of equal segments, each of which takes its random
// numbers from one stream. A segment is a sample, or a plane if all channels of a channels-first
// tensor share a mask. Any other shared axis is treated as if the block spanned that axis. Within a
// segment, a block at a later position starts at a later cell, unless blocks overhang.
struct Geometry {
  uint32_t cells;
  Divisor segment_cells;
  uint32_t segment_positions;
  Divisor segments_per_stream;
  uint64_t first_stream;

  // These three hold Tensor's `count` (but at least 1), PlanePositions() and Overhangs().
  Divisor count;
  uint32_t plane_positions;
  bool overhangs;

  // The axes of a segment, in the order channel, depth, height and width.
  struct Axis {
    Divisor stride, positions;
    uint32_t extent, block;
    uint32_t overhang;  // how many cells before the map the block at position 0 begins
  } axes[4];

  // These fields describe the same axes in a form that makes CellOf fast, for blocks that do not
  // overhang. Consecutive positions are `position_stride` cells apart. Where the positions wrap
  // into the next row, depth slice or channel, `carry` more cells are skipped. `wraps` leaves out
  // the wraps that skip nothing.
  uint32_t position_stride;
  uint32_t wrap_count;
  struct {
    // How often this wrap occurs. The first entry counts in positions, and each later entry counts
    // in wraps of the entry before it.
    Divisor period;
    uint32_t carry;
  } wraps[3];

  Repeats block[4];  // a block is one cell repeated by these loops, innermost first
  uint32_t reach;    // the distance in memory from a block's first cell to its last

  DROPBLOCK_INLINE uint64_t StreamOf(uint32_t segment) const {
    return first_stream + segments_per_stream.Divide(segment);
  }

  // Returns the first cell, within its segment, of the block at `position`. `count` must equal
  // `wrap_count`. It is a parameter so that a caller can pass a constant, and get a loop without
  // branches.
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

  // Returns how many of a segment's positions have their first cell before `cell`.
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

  // Bounds the range of positions that matter to a range of cells, for blocks that overhang.
  // Without `upper`, no block at a position before the result covers `cell` or a later cell. With
  // `upper`, no block at a position after the result covers `cell` or an earlier cell.
  DROPBLOCK_INLINE uint32_t BoundOfPositions(uint32_t cell, bool upper) const {
    uint32_t bound = 0;
    // Each axis tightens the bound, up to the first axis along which a block spans several cells.
    bool narrows = true;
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

// The tensor must hold at least one cell. Three numbers must each be below 2^31: its cells, all the
// blocks that `tensor.count` asks for, and the positions in one sample.
Geometry MakeGeometry(const Tensor& tensor, uint64_t sample_offset);
Plane MakePlane(const Tensor& tensor, bool calibrate);

}  // namespace dropblock
