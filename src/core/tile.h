// Which chunks can reach a tile, a range of cells in memory order. Both devices build the mask a
// tile at a time in fast memory. A chunk may be listed twice or needlessly: painting is idempotent
// and is clipped to the tile.
#pragma once

#include "core/geometry.h"

namespace dropblock {

// The same chunks of `units` consecutive units: `lines` runs of `line_chunks` each.
struct Span {
  uint32_t first_unit, units;
  uint32_t first_position, lines, line_chunks;

  DROPBLOCK_INLINE uint32_t Size() const { return units * lines * line_chunks; }

  DROPBLOCK_INLINE uint32_t FirstChunk(const Geometry& geometry, uint32_t chunk_bits,
                                       uint32_t line) const {
    return (first_position + line * geometry.line_positions) >> chunk_bits;
  }
};

// The chunks with a block that may touch the cells from `begin` to `end` of each unit.
DROPBLOCK_INLINE Span SpanOf(const Geometry& geometry, uint32_t chunk_bits, uint32_t first_unit,
                             uint32_t units, uint32_t begin, uint32_t end) {
  // Later lines lie up to lines - 1 cells after the first, which PositionsBefore measures.
  const uint32_t halo = geometry.reach + geometry.lines - 1;
  const uint32_t first = geometry.PositionsBefore(begin - Min(begin, halo));
  const uint32_t count = geometry.PositionsBefore(end) - first;
  if (count == 0) return {first_unit, 0, first, 1, 1};

  const uint32_t last = first + (geometry.lines - 1) * geometry.line_positions + count - 1;
  const uint32_t unbroken = (last >> chunk_bits) - (first >> chunk_bits) + 1;
  // Lines start anywhere in a chunk, so allow each the most chunks that it could touch.
  const uint32_t per_line = ((count + (1u << chunk_bits) - 2) >> chunk_bits) + 1;
  if (uint64_t{per_line} * geometry.lines >= unbroken) {
    return {first_unit, units, first, 1, unbroken};
  }
  return {first_unit, units, first, geometry.lines, per_line};
}

struct TileSpans {
  Span head, rest;  // the first unit that the tile overlaps, and the others
};

DROPBLOCK_INLINE TileSpans SpansOfTile(const Geometry& geometry, uint32_t chunk_bits,
                                       uint32_t begin, uint32_t end) {
  const uint32_t size = geometry.unit_cells.value;
  const uint32_t unit = geometry.unit_cells.Divide(begin);
  const uint32_t others = geometry.unit_cells.Divide(end - 1) - unit;
  begin -= unit * size;
  end -= unit * size;
  return {SpanOf(geometry, chunk_bits, unit, 1, begin, Min(end, size)),
          SpanOf(geometry, chunk_bits, unit + 1, others, 0, others == 1 ? end - size : size)};
}

}  // namespace dropblock
