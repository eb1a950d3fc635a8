// Finds the chunks whose blocks can reach a tile. A tile is a range of cells in memory order, and
// the CPU and the GPU both build the mask a tile at a time in fast memory. Listing a chunk
// needlessly does no harm, because blocks are clipped to the tile. StartDistribution explains
// chunks, and Geometry explains segments.
#pragma once

#include "core/mask/geometry.h"

namespace dropblock {

// A range of chunks, taken from each of several consecutive segments.
struct ChunkSpan {
  uint32_t first_segment, segments;
  uint32_t first_chunk, chunks;

  DROPBLOCK_INLINE uint32_t Size() const { return segments * chunks; }
};

struct TileSpans {
  // `head` lies in the first segment that the tile overlaps, and `rest` in the later segments.
  ChunkSpan head, rest;
};

DROPBLOCK_INLINE TileSpans SpansOfTile(const Geometry& geometry,
                                       const StartDistribution& distribution, uint32_t begin,
                                       uint32_t end) {
  const uint32_t size = geometry.segment_cells.value;
  const uint32_t segment = geometry.segment_cells.Divide(begin);
  const uint32_t others = geometry.segment_cells.Divide(end - 1) - segment;
  begin -= segment * size;
  end -= (segment + others) * size;

  // These three count positions, or blocks if the count of blocks is fixed. They are turned into
  // counts of chunks below.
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
