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

DROPBLOCK_INLINE TileSpans SpansOfTile(const Geometry& geometry, uint32_t chunk_bits,
                                       uint32_t begin, uint32_t end) {
  const uint32_t size = geometry.segment_cells.value;
  const uint32_t segment = geometry.segment_cells.Divide(begin);
  const uint32_t others = geometry.segment_cells.Divide(end - 1) - segment;
  begin -= segment * size;
  end -= (segment + others) * size;

  const auto chunks_for = [&](uint32_t positions) {
    return (positions + (1u << chunk_bits) - 1) >> chunk_bits;
  };
  const uint32_t first = geometry.PositionsBefore(begin - Min(begin, geometry.reach)) >> chunk_bits;
  const uint32_t last = chunks_for(geometry.PositionsBefore(end));
  const uint32_t all = chunks_for(geometry.segment_positions);
  return {{segment, 1, first, (others == 0 ? last : all) - first},
          {segment + 1, others, 0, others == 1 ? last : all}};
}

}  // namespace dropblock
