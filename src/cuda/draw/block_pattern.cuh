// Setting the bits of one dropped block, in a tile in shared memory.
#pragma once

#include "core/mask/geometry.h"

namespace dropblock::cuda {

// The numbers of spare words before and after a tile. Writes that miss the tile go to a spare word,
// which saves a branch. Each lane has its own spare word after the tile, so that the lanes' writes
// do not collide. Both numbers are multiples of four, which keeps the tile aligned to 16 bytes.
constexpr uint32_t kWordsBefore = 4, kWordsAfter = 36;

// A bit for each cell of a tile, which is set if the cell is dropped. Cells are counted from the
// tile's start. A caller may pass cells outside the tile, whose bits then have no effect.
struct BitTile {
  uint32_t address;  // the address in shared memory of the word before the tile
  uint32_t spare;    // this lane's spare word, counted in words from `address`
  int cells;

  __device__ __forceinline__ BitTile(const void* tile, int size) : cells(size) {
    address = uint32_t(__cvta_generic_to_shared(tile)) - 4;
    spare = 1 + CeilDiv(size, 128) * 4 + threadIdx.x % 32;
    // This keeps both values in registers. The compiler would otherwise recompute them for each
    // write, which is slow.
    asm("" : "+r"(address), "+r"(spare));
  }

  // ORs `pattern` into the 32 cells from `cell` on.
  __device__ __forceinline__ void Or32(int cell, uint32_t pattern) const {
    const uint32_t word = address + 4 * min((uint32_t(cell) + 32) / 32, spare);
    AtomicOr(word, __funnelshift_l(0, pattern, cell));
    const uint32_t spill = __funnelshift_l(pattern, 0, cell);
    if (spill) AtomicOr(word + 4, spill);
  }

  __device__ __forceinline__ static void AtomicOr(uint32_t word, uint32_t bits) {
    asm volatile("red.shared.or.b32 [%0], %1;" ::"r"(word), "r"(bits) : "memory");
  }
};

// A dropped block, described as a pattern of 32 cells that nested loops repeat. The pattern holds
// as many of the block's rows as fit. For example, it holds all of a 3x3 block on a map 14 cells
// wide.
struct BlockPattern {
  // A loop that repeats the pattern `count` times, `step` cells apart. The last repeat is pulled
  // back to offset `last`, so that it ends where the block ends. It may overlap the repeat before
  // it.
  struct Loop {
    uint32_t count = 1;
    Divisor step;
    uint32_t last = 0;

    __device__ __forceinline__ int Offset(uint32_t i) const { return min(i * step.value, last); }
  };

  uint32_t pattern = 1;
  uint32_t reach;
  uint32_t most_slices_log2;
  Loop inner, middle[2], outer;

  explicit BlockPattern(const Geometry& geometry) : reach(geometry.reach) {
    Loop loops[4];
    int used = 0;
    for (const Repeats& repeats : geometry.block) {
      uint32_t copies = 1;
      while (used == 0 && copies < repeats.count && repeats.stride + HighestSetBit(pattern) < 32) {
        pattern |= pattern << repeats.stride;
        ++copies;
      }
      if (copies == repeats.count) continue;
      loops[used++] = {CeilDiv(repeats.count, copies), Divisor(copies * repeats.stride),
                       (repeats.count - copies) * repeats.stride};
    }
    // Only the outer loop is clipped to the tile, so a single long loop is split in two.
    constexpr uint32_t kPiece = 256;
    if (used == 1 && loops[0].count > 4 * kPiece) {
      const Loop whole = loops[0];
      loops[0] = {kPiece, whole.step, (kPiece - 1) * whole.step.value};
      loops[used++] = {CeilDiv(whole.count, kPiece), Divisor(kPiece * whole.step.value),
                       whole.last - loops[0].last};
    }
    inner = loops[0];
    most_slices_log2 = HighestSetBit(2 * inner.count - 1);
    if (used > 1) outer = loops[used - 1];
    for (int i = 1; i < used - 1; ++i) middle[i - 1] = loops[i];
  }

  bool IsNested() const { return outer.count > 1; }

  // Sets the block that starts at `cell`. `slices` threads may share the work: thread `slice` then
  // takes every `slices`th step of the inner loop.
  template <bool kNested>
  __device__ __forceinline__ void Rasterize(const BitTile& bits, int cell, uint32_t slice,
                                            uint32_t slices) const {
    const auto set_inner = [&](int first) {
      if (!kNested && inner.count == 1) return bits.Or32(first, pattern);
#pragma unroll 1
      for (uint32_t i = slice; i < inner.count; i += slices) {
        bits.Or32(first + inner.Offset(i), pattern);
      }
    };
    if (!kNested) return set_inner(cell);

    if (cell >= bits.cells || cell + int(reach) < 0) return;
    // The outer loop skips the steps that end before the tile, or that start after it.
    const int short_by = -(cell + int(reach - outer.last));
    const uint32_t room = bits.cells - cell;
    const uint32_t end = outer.last < room ? outer.count : outer.step.Divide(room - 1) + 1;
#pragma unroll 1
    for (uint32_t i = short_by > 0 ? outer.step.Divide(short_by - 1) + 1 : 0; i < end; ++i) {
      const int first = cell + outer.Offset(i);
      if (middle[0].count == 1) {
        set_inner(first);
        continue;
      }
#pragma unroll 1
      for (uint32_t j = 0; j < middle[1].count; ++j) {
#pragma unroll 1
        for (uint32_t k = 0; k < middle[0].count; ++k) {
          set_inner(first + middle[1].Offset(j) + middle[0].Offset(k));
        }
      }
    }
  }
};

}  // namespace dropblock::cuda
