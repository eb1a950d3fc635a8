// Drawing the blocks that reach one tile, by one thread block.
#pragma once

#include "core/starts.h"
#include "core/tile.h"
#include "cuda/brush.cuh"

namespace dropblock::cuda {

// 512 threads wait longer at barriers, and measure 1 to 2 microseconds slower.
constexpr uint32_t kPaintThreads = 256;
// A sparse chunk holds at most 8.6 darts on average, so ten places a thread all but always suffice.
constexpr uint32_t kListCapacity = 10 * kPaintThreads;

// What the threads of a block share, besides the tile.
struct Board {
  Law law;
  bool is_new_law;  // solved here, for a rate in an array
  uint64_t key;
  Counter counter;
  TileSpans spans;
  uint32_t thrown;  // darts of all rounds so far
  struct alignas(8) {
    uint32_t position;  // a chunk's first, within its unit
    int unit_cell;      // its unit's first cell, counted from the tile's
  } chunks[kPaintThreads];
  uint32_t list[kListCapacity];  // an index into `chunks` in the high half, a dart in the low one
};

// Chunks hold unequal numbers of darts, so a thread that painted its own would idle most of the
// time. In each round every thread draws a chunk and lists its darts; then all share out the list.
template <bool kNested>
struct TilePainter {
  const Geometry& geometry;
  const Brush& brush;
  Board& board;
  const Canvas canvas;
  const uint32_t begin;
  const uint32_t capacity;

  __device__ __forceinline__ void Paint() const {
    const uint32_t chunks = board.spans.head.Size() + board.spans.rest.Size();
    if (board.law.regime == Regime::kDense && geometry.reach == 0 && geometry.wrap_count == 0 &&
        geometry.position_stride == 1) {
      return PaintWords(chunks);
    }
    // `place` is where this thread's darts stand among all that were thrown.
    uint32_t painted = 0, place = 0, item = threadIdx.x;
    bool repeat = false;  // the round's darts overflowed the list, so it is drawn again
#pragma unroll 1
    while (item - threadIdx.x < chunks) {
      if (item < chunks) List(Locate(item), repeat, painted, place);
      __syncthreads();
      const uint32_t darts = board.thrown - painted;
      PaintList(min(darts, capacity));
      painted += min(darts, capacity);
      repeat = darts > capacity;
      if (!repeat) item += kPaintThreads;
      __syncthreads();
    }
  }

  // Fills this thread's entry of `board.chunks`.
  __device__ __forceinline__ ChunkSource Locate(uint32_t item) const {
    const uint32_t head_size = board.spans.head.Size();
    const Span& span = item < head_size ? board.spans.head : board.spans.rest;
    const uint32_t index = item < head_size ? item : item - head_size;
    const uint32_t skipped = index / span.chunks, unit = span.first_unit + skipped;
    const uint32_t chunk = span.first_chunk + (index - skipped * span.chunks);
    board.chunks[threadIdx.x] = {chunk << board.law.chunk_bits,
                                 int(unit * geometry.unit_cells.value - begin)};
    return {board.key, geometry.StreamOf(unit), chunk};
  }

  // The tails fall, so a binary search counts those above the word.
  __device__ __forceinline__ uint32_t CountDarts(uint32_t word) const {
    uint32_t count = 0;
#pragma unroll
    for (uint32_t step = 16; step; step /= 2) {
      const uint32_t last = count + step - 1;
      if ((step > 1 || last < kMaxDarts) && word < board.law.tails[last]) count += step;
    }
    return count;
  }

  // Lists those of a chunk's starts that fall among the next `capacity`, by the rule of DenseStarts
  // or of ForEachDart.
  __device__ __forceinline__ void List(const ChunkSource& source, bool repeat, uint32_t painted,
                                       uint32_t& place) const {
    const bool dense = board.law.regime == Regime::kDense;
    Words words = dense ? Words{DenseStarts(source, board.law.threshold)} : source.Draw(0);
    const int count = dense ? __popc(words.x) : CountDarts(words.x);
    if (!repeat) place = atomicAdd(&board.thrown, count);
    const int first = place - painted;
    if (dense) {
      uint32_t slot = first;
#pragma unroll 1
      for (uint32_t starts = words.x; starts; starts &= starts - 1, ++slot) {
        if (slot < capacity) board.list[slot] = threadIdx.x << 16 | LowestSetBit(starts);
      }
      return;
    }
    // A bit for each 16-bit half of the chunk's words; the first two halves were the count.
    uint32_t wanted =
        (LowBits(max(min(count, int(capacity) - first), 0)) & ~LowBits(max(-first, 0))) << 2;
#pragma unroll 1
    for (int draw = 0;; words = source.Draw(++draw)) {
      const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
      int slot = first - 2 + kDartsPerDraw * draw;
      asm("" : "+r"(slot));  // or the compiler works it out again for each store
#pragma unroll
      for (int i = 0; i < kDartsPerDraw; ++i) {
        const uint32_t entry = __byte_perm(pairs[i / 2], threadIdx.x, i % 2 ? 0x5432 : 0x5410);
        if (wanted >> i & 1) board.list[slot + i] = entry;
      }
      if (!(wanted >>= kDartsPerDraw)) break;
    }
  }

  __device__ __forceinline__ void PaintList(uint32_t darts) const {
    // Where darts are few, several threads take each.
    const uint32_t shift = darts - 1 < kPaintThreads / 2
                               ? min(HighestSetBit(kPaintThreads) - HighestSetBit(2 * darts - 1),
                                     brush.most_slices_log2)
                               : 0;
    const uint32_t slices = 1u << shift, within = (1u << board.law.chunk_bits) - 1;
#pragma unroll 1
    for (uint32_t first = 0; first < darts; first += kPaintThreads) {
      const uint32_t i = first + (threadIdx.x >> shift);
      if (i < darts) {
        const uint32_t entry = board.list[i];
        const auto chunk = board.chunks[entry >> 16];
        const uint32_t position = chunk.position + (entry & within);
        if (position < geometry.unit_positions) {
          brush.Paint<kNested>(canvas,
                               chunk.unit_cell + geometry.CellOf(position, geometry.wrap_count),
                               threadIdx.x & (slices - 1), slices);
        }
      }
      __syncwarp();  // lanes that part in a loop of atomics do not rejoin by themselves
    }
  }

  // Dense starts of single cells are mask words already.
  __device__ __forceinline__ void PaintWords(uint32_t chunks) const {
#pragma unroll 1
    for (uint32_t first = 0; first < chunks; first += kPaintThreads) {
      if (first + threadIdx.x < chunks) {
        const uint32_t starts = DenseStarts(Locate(first + threadIdx.x), board.law.threshold);
        const auto chunk = board.chunks[threadIdx.x];
        canvas.Stamp(chunk.unit_cell + chunk.position,
                     starts & LowBits(geometry.unit_positions - chunk.position));
      }
      __syncwarp();
    }
    __syncthreads();
  }
};

}  // namespace dropblock::cuda
