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
};

// `count` items that lie `stride` cells apart.
struct Steps {
  uint32_t count = 1, stride = 0;
};

// The tensor is a row of equal units, each drawn from one random stream: samples, or planes when
// all channels of a channels-first tensor share a mask. Any other shared axis is modelled as a
// block that spans the axis.
struct Geometry {
  uint32_t cells;
  Divisor unit_cells;
  uint32_t unit_positions;
  Divisor units_per_stream;
  uint64_t first_stream;

  // Positions are numbered along channel, depth, height, width; these run from width outwards.
  Divisor positions[3];
  uint32_t carries[4];  // see CellOf

  // In memory, a unit is `lines` interleaved lines (the channels, when they come last), and along
  // a line cells rise with positions. These describe a line's axes, outermost first.
  uint32_t lines, line_positions;
  Divisor line_strides[4];
  uint32_t line_counts[4];

  // A block is `run` adjacent cells, repeated by three nested loops, outermost first.
  uint32_t run;
  Steps repeats[3];
  uint32_t reach;  // from a block's first cell to its last

  DROPBLOCK_INLINE uint64_t StreamOf(uint32_t unit) const {
    return first_stream + units_per_stream.Divide(unit);
  }

  // The first cell, within its unit, of the block at `position`.
  DROPBLOCK_INLINE uint32_t CellOf(uint32_t position) const {
    const uint32_t row = positions[0].Divide(position);
    const uint32_t slice = positions[1].Divide(row);
    const uint32_t channel = positions[2].Divide(slice);
    return position * carries[0] + row * carries[1] + slice * carries[2] + channel * carries[3];
  }

  // How many positions of a unit's first line have their first cell before `cell`.
  DROPBLOCK_INLINE uint32_t PositionsBefore(uint32_t cell) const {
    uint32_t before = 0;
    bool inside = true;
    DROPBLOCK_UNROLL
    for (int axis = 0; axis < 4; ++axis) {
      const uint32_t index = line_strides[axis].Divide(cell);
      cell -= index * line_strides[axis].value;
      before = before * line_counts[axis] + (inside ? Min(index, line_counts[axis]) : 0);
      inside = inside && index < line_counts[axis];
    }
    return before + (inside && cell > 0);
  }

  // Whether each cell is a block of its own, numbered as in memory.
  DROPBLOCK_INLINE bool PositionsAreCells() const { return reach == 0 && lines == 1; }
};

// The tensor must hold at least one cell, and fewer than 2^31.
Geometry MakeGeometry(const Tensor& tensor, uint64_t sample_offset);
Plane MakePlane(const Tensor& tensor, bool calibrate);

}  // namespace dropblock
