// Draws blocks that may overhang the map. The part of such a block that lies in the map is a box.
// Boxes differ in size, so they cannot all use one pattern of bits, as blocks inside the map do.
#pragma once

#include "core/mask/geometry.h"

namespace dropblock {

struct Box {
  uint32_t first;  // the box's first cell, within its segment (see Geometry)
  uint32_t run;    // the number of cells in one row, which are adjacent in memory
  uint32_t rows, slices;
};

// Returns the part of the block at `position` that lies in the map.
DROPBLOCK_INLINE Box BoxOf(const Geometry& geometry, uint32_t position) {
  uint32_t first = 0, sizes[4];
  DROPBLOCK_UNROLL
  for (int i = 3; i > 0; --i) {
    const Geometry::Axis& axis = geometry.axes[i];
    const uint32_t outer = axis.positions.Divide(position);
    const uint32_t index = position - outer * axis.positions.value;
    const uint32_t begin = Max(index, axis.overhang) - axis.overhang;
    sizes[i] = Min(index + axis.block - axis.overhang, axis.extent) - begin;
    first += begin * axis.stride.value;
    position = outer;
  }
  return {first + position * geometry.axes[0].stride.value,
          sizes[3] * geometry.axes[3].stride.value, sizes[2], sizes[1]};
}

// Sets a box's bits, one word of `kBits` cells at a time. Each word covers as many of the box's
// rows as fit into it.
template <typename Word, uint32_t kBits>
struct BoxPainter {
  uint32_t row_stride, slice_stride;
  uint32_t rows_per_word = 1;
  Word row_starts = 1;  // has a bit set at the first cell of each row in a word
  // The number of words that an uncut block needs from top to bottom, and along one row.
  uint32_t words_down, words_across;
  uint32_t slices;  // the depth of an uncut block

  explicit BoxPainter(const Geometry& geometry)
      : row_stride(geometry.axes[2].stride.value), slice_stride(geometry.axes[1].stride.value) {
    const uint32_t rows = geometry.axes[2].block;
    const uint32_t run = geometry.axes[3].block * geometry.axes[3].stride.value;
    while (rows_per_word < rows && rows_per_word * row_stride + run <= kBits) {
      row_starts |= Word{1} << rows_per_word++ * row_stride;
    }
    words_down = CeilDiv(rows, rows_per_word);
    words_across = CeilDiv(run, kBits);
    slices = geometry.axes[1].block;
  }

  // Whether a block takes only a few words, one below the other. For such a block it is not worth
  // working out which words touch the tile, as Paint does.
  DROPBLOCK_INLINE bool IsSmall() const {
    return slices == 1 && words_across == 1 && words_down <= 16;
  }

  // Returns the bits of the next word of a box that has `rows` rows left, of `run` cells each.
  DROPBLOCK_INLINE Word Pattern(uint32_t run, uint32_t rows) const {
    return Ones(run) * row_starts & Ones(rows * row_stride);
  }

  // Calls `set(cell, pattern)` for each word of the box that touches a tile of `cells` cells (see
  // tile.h). `first` is the box's first cell, and both it and `cell` count from the tile's start.
  // `parts` threads may share the work, and this thread is number `part`. They divide the loop over
  // the rows or the loop along a row, whichever is longer.
  template <typename Set>
  DROPBLOCK_INLINE void Paint(const Box& box, int first, int cells, uint32_t part, uint32_t parts,
                              Set set) const {
    const auto steps_before_tile = [](int cell, uint32_t stride) {
      return cell < 0 ? uint32_t(-cell) / stride : 0;
    };
    const bool shares_rows = words_down >= words_across;
    DROPBLOCK_ROLLED
    for (uint32_t slice = steps_before_tile(first, slice_stride); slice < box.slices; ++slice) {
      const int corner = first + slice * slice_stride;
      if (corner >= cells) break;
      DROPBLOCK_ROLLED
      for (uint32_t row =
               steps_before_tile(corner, row_stride) + shares_rows * part * rows_per_word;
           row < box.rows; row += (shares_rows ? parts : 1) * rows_per_word) {
        const int left = corner + row * row_stride;
        if (left >= cells) break;
        DROPBLOCK_ROLLED
        for (uint32_t x = (steps_before_tile(left, kBits) + !shares_rows * part) * kBits;
             x < box.run && left + int(x) < cells; x += (shares_rows ? 1 : parts) * kBits) {
          set(left + int(x), Pattern(box.run - x, box.rows - row));
        }
      }
    }
  }

 private:
  DROPBLOCK_INLINE static Word Ones(uint32_t count) {
    if constexpr (kBits == 32) return LowBits(count);
    return (uint64_t{1} << Min(count, kBits)) - 1;
  }
};

}  // namespace dropblock
