// Sets the cells of blocks that may overhang the map, in one tile's bits.
#pragma once

#include "core/mask/boxes.h"

namespace dropblock::cpu {

// Calls `visit(i)` for each index below `count`, taking turns among eight distant parts of that
// range. Neighbours in a list of block starts often write to the same word, so in plain order each
// store would wait for the store before it.
template <typename Visit>
DROPBLOCK_INLINE void VisitInTurns(size_t count, Visit visit) {
  const size_t part = count / 8;
  for (size_t i = 0; i < part; ++i) {
    DROPBLOCK_UNROLL
    for (size_t k = 0; k < 8; ++k) visit(k * part + i);
  }
  for (size_t i = 8 * part; i < count; ++i) visit(i);
}

class BoxMarker {
 public:
  // `marks` holds a bit for each cell, in `words` words. One spare word must follow them, which
  // receives the writes that fall outside.
  DROPBLOCK_INLINE BoxMarker(const Geometry& geometry, uint64_t* marks, uint32_t words)
      : geometry_(geometry),
        painter_(geometry),
        bytes_(reinterpret_cast<char*>(marks)),
        cells_(Min<uint64_t>(uint64_t{64} * words, INT32_MAX)),
        miss_(64 * words) {}

  // Sets the bits of the `count` blocks at `positions`. A position counts within its segment (see
  // Geometry). `offsets[i]` is the first cell of block i's segment, counted from the first cell of
  // `marks`.
  DROPBLOCK_INLINE void Mark(const uint32_t* positions, const uint32_t* offsets,
                             size_t count) const {
    if (painter_.IsSmall()) {
      for (size_t i = 0; i < count; i += kGroup) {
        MarkSmall(positions + i, offsets + i, Min(count - i, kGroup));
      }
      return;
    }
    for (size_t i = 0; i < count; ++i) {
      if (positions[i] >= geometry_.segment_positions) continue;
      const Box box = BoxOf(geometry_, positions[i]);
      painter_.Paint(box, offsets[i] + box.first, cells_, 0, 1, [&](int cell, uint64_t pattern) {
        cell < 0 ? Set(0, pattern >> -cell) : Set(cell, pattern);
      });
    }
  }

 private:
  static constexpr size_t kGroup = 512;

  // Does Mark's work for at most kGroup small blocks. A box is the part of a block that lies in the
  // map. To avoid a branch, every box is written as the same number of words as a whole block, and
  // some of those words may be empty. A word that begins before `marks` is discarded, which is safe
  // because its block cannot reach the tile.
  DROPBLOCK_INLINE void MarkSmall(const uint32_t* positions, const uint32_t* offsets,
                                  size_t count) const {
    uint32_t cells[kGroup], runs[kGroup], rows[kGroup];
    for (size_t i = 0; i < count; ++i) {
      const Box box = BoxOf(geometry_, positions[i]);
      cells[i] = offsets[i] + box.first;
      runs[i] = box.run;
      rows[i] = positions[i] < geometry_.segment_positions ? box.rows : 0;
    }
    // Without this local copy, the compiler must assume that the stores below change the members.
    const BoxMarker self = *this;
    for (uint32_t word = 0; word < painter_.words_down; ++word) {
      const uint32_t row = word * painter_.rows_per_word, offset = row * painter_.row_stride;
      VisitInTurns(count, [&](size_t i) {
        self.Set(Min(cells[i] + offset, self.miss_),
                 self.painter_.Pattern(runs[i], Max(rows[i], row) - row));
      });
    }
  }

  DROPBLOCK_INLINE void Set(uint32_t cell, uint64_t pattern) const {
    uint64_t word;
    memcpy(&word, bytes_ + cell / 8, sizeof(word));
    word |= pattern << cell % 8;
    memcpy(bytes_ + cell / 8, &word, sizeof(word));
  }

  const Geometry& geometry_;
  // A pattern of 56 bits fits in eight bytes, at whichever bit of the first byte it begins.
  const BoxPainter<uint64_t, 56> painter_;
  char* const bytes_;
  const int cells_;
  const uint32_t miss_;
};

}  // namespace dropblock::cpu
