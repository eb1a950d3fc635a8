// Which chunks can reach a tile, a range of cells in memory order. Both devices build the mask a
// tile at a time in fast memory. A chunk may be listed needlessly, as blocks are clipped to it.
#pragma once

#include "core/mask/geometry.h"

namespace dropblock {

// The same chunks of several consecutive segments.
struct ChunkSpan {
  uint32_t first_segment, segments;
  uint32_t first_chunk, chunks;

  DROPBLOCK_INLINE uint32_t Size() const { return segments * chunks; }
};

struct TileSpans {
  ChunkSpan head, rest;  // the first segment that the tile overlaps, and the others
};

DROPBLOCK_INLINE TileSpans SpansOfTile(const Geometry& geometry,
                                       const StartDistribution& distribution, uint32_t begin,
                                       uint32_t end) {
  const uint32_t size = geometry.segment_cells.value;
  const uint32_t segment = geometry.segment_cells.Divide(begin);
  const uint32_t others = geometry.segment_cells.Divide(end - 1) - segment;
  begin -= segment * size;
  end -= (segment + others) * size;

  // In positions, or in counted blocks.
  uint32_t first, last, all = geometry.segment_positions;
  if (distribution.method == SamplingMethod::kCounted) {
    const Geometry::Axis& planes = geometry.axes[0];
    first = planes.stride.Divide(begin) * geometry.count.value;
    last = (planes.stride.Divide(end - 1) + 1) * geometry.count.value;
    all = planes.positions.value * geometry.count.value;
  } else if (geometry.overhangs) {
    first = geometry.BoundOfPositions(begin, false);
    last = geometry.BoundOfPositions(end - 1, true) + 1;
  } else {
    first = geometry.PositionsBefore(begin - Min(begin, geometry.reach));
    last = geometry.PositionsBefore(end);
  }

  const uint32_t bits = distribution.chunk_bits, rounding = (1u << bits) - 1;
  first >>= bits;
  last = (last + rounding) >> bits;
  all = (all + rounding) >> bits;
  return {{segment, 1, first, (others == 0 ? last : all) - first},
          {segment + 1, others, 0, others == 1 ? last : all}};
}

}  // namespace dropblock
