// Which chunks can reach a tile, a range of cells in memory order. Both devices build the mask a
// tile at a time in fast memory. A chunk may be listed needlessly: painting is clipped to the tile.
#pragma once

#include "core/geometry.h"

namespace dropblock {

// The same chunks of several consecutive units.
struct Span {
  uint32_t first_unit, units;
  uint32_t first_chunk, chunks;

  DROPBLOCK_INLINE uint32_t Size() const { return units * chunks; }
};

struct TileSpans {
  Span head, rest;  // the first unit that the tile overlaps, and the others
};

DROPBLOCK_INLINE TileSpans SpansOfTile(const Geometry& geometry, uint32_t chunk_bits,
                                       uint32_t begin, uint32_t end) {
  const uint32_t size = geometry.unit_cells.value;
  const uint32_t unit = geometry.unit_cells.Divide(begin);
  const uint32_t others = geometry.unit_cells.Divide(end - 1) - unit;
  begin -= unit * size;
  end -= (unit + others) * size;

  const auto chunks_for = [&](uint32_t positions) {
    return (positions + (1u << chunk_bits) - 1) >> chunk_bits;
  };
  const uint32_t first = geometry.PositionsBefore(begin - Min(begin, geometry.reach)) >> chunk_bits;
  const uint32_t last = chunks_for(geometry.PositionsBefore(end));
  const uint32_t all = chunks_for(geometry.unit_positions);
  return {{unit, 1, first, (others == 0 ? last : all) - first},
          {unit + 1, others, 0, others == 1 ? last : all}};
}

}  // namespace dropblock
