// One thread block samples the starts of the dropped blocks that reach its tile, and sets their
// bits.
#pragma once

#include "core/mask/boxes.h"
#include "core/mask/starts.h"
#include "core/mask/tile.h"
#include "cuda/draw/block_pattern.cuh"

namespace dropblock::cuda {

// With 512 threads the barriers take longer, and the kernel measures 1 to 2 microseconds slower.
constexpr uint32_t kRasterizeThreads = 256;
// A sparse chunk holds at most 8.6 darts on average, so ten entries a thread nearly always do.
constexpr uint32_t kListCapacity = 10 * kRasterizeThreads;

// How a block's bits are set: by one loop over a BlockPattern, by several, or as a box that is cut
// at the map's edges.
enum class Blocks { kFlat, kNested, kCut };
using TilePainter = BoxPainter<uint32_t, 32>;

// A thread block's shared memory, besides the tile.
struct TileShared {
  double rate;  // kept here, as registers are scarce
  StartDistribution distribution;
  bool is_new_distribution;  // solved here, for a rate in an array
  uint64_t key;
  SequenceCounter counter;
  TileSpans spans;
  uint32_t thrown;  // darts of all rounds so far
  struct alignas(8) {
    uint32_t position;  // a chunk's first within its segment, or its first counted block
    int segment_cell;   // its segment's first cell, counted from the tile's
  } chunks[kRasterizeThreads];
  uint32_t list[kListCapacity];  // an index into `chunks` in the high half, a dart in the low one
};

// Chunks hold unequal numbers of darts, so a thread that set only its own chunk's blocks would idle
// most of the time. So in each round every thread samples one chunk and adds its darts to a shared
// list, and then the threads share out that list evenly.
template <Blocks kBlocks>
struct TileRasterizer {
  const Geometry& geometry;
  const BlockPattern& block;
  const TilePainter& painter;
  TileShared& shared;
  const BitTile bits;
  const uint32_t begin;
  const uint32_t capacity;

  __device__ __forceinline__ void Rasterize() const {
    const uint32_t chunks = shared.spans.head.Size() + shared.spans.rest.Size();
    if (shared.distribution.method == SamplingMethod::kDense && geometry.reach == 0 &&
        geometry.wrap_count == 0 && geometry.position_stride == 1) {
      return RasterizeWords(chunks);
    }
    if (shared.distribution.method == SamplingMethod::kCounted) return RasterizeCounted(chunks);
    // `place` is where this thread's darts stand among all that were thrown.
    uint32_t done = 0, place = 0, item = threadIdx.x;
    bool repeat = false;  // the round's darts overflowed the list, so the round is run again
#pragma unroll 1
    while (item - threadIdx.x < chunks) {
      if (item < chunks) List(Locate(item), repeat, done, place);
      __syncthreads();
      const uint32_t darts = shared.thrown - done;
      RasterizeList(min(darts, capacity));
      done += min(darts, capacity);
      repeat = darts > capacity;
      if (!repeat) item += kRasterizeThreads;
      __syncthreads();
    }
  }

  // Finds the tile's chunk number `item`, and fills this thread's entry of `shared.chunks`.
  __device__ __forceinline__ ChunkSource Locate(uint32_t item) const {
    const uint32_t head_size = shared.spans.head.Size();
    const ChunkSpan& span = item < head_size ? shared.spans.head : shared.spans.rest;
    const uint32_t index = item < head_size ? item : item - head_size;
    const uint32_t skipped = index / span.chunks, segment = span.first_segment + skipped;
    const uint32_t chunk = span.first_chunk + (index - skipped * span.chunks);
    shared.chunks[threadIdx.x] = {chunk << shared.distribution.chunk_bits,
                                  int(segment * geometry.segment_cells.value - begin)};
    return {shared.key, geometry.StreamOf(segment), chunk};
  }

  // The number of `tails` above `word`. They are in falling order, so this is a binary search.
  __device__ __forceinline__ uint32_t CountDarts(uint32_t word) const {
    uint32_t count = 0;
#pragma unroll
    for (uint32_t step = 16; step; step /= 2) {
      const uint32_t last = count + step - 1;
      if ((step > 1 || last < kMaxDarts) && word < shared.distribution.tails[last]) count += step;
    }
    return count;
  }

  // Lists those of a chunk's starts that fall among the next `capacity`, by the rule of DenseStarts
  // or of ForEachDart.
  __device__ __forceinline__ void List(const ChunkSource& source, bool repeat, uint32_t done,
                                       uint32_t& place) const {
    const bool dense = shared.distribution.method == SamplingMethod::kDense;
    PhiloxWords words =
        dense ? PhiloxWords{DenseStarts(source, shared.distribution.threshold)} : source.WordsAt(0);
    const int count = dense ? __popc(words.x) : CountDarts(words.x);
    if (!repeat) place = atomicAdd(&shared.thrown, count);
    const int first = place - done;
    if (dense) {
      uint32_t slot = first;
#pragma unroll 1
      for (uint32_t starts = words.x; starts; starts &= starts - 1, ++slot) {
        if (slot < capacity) shared.list[slot] = threadIdx.x << 16 | LowestSetBit(starts);
      }
      return;
    }
    // Bit i says whether to list the 16-bit half i of the chunk's words. Halves 0 and 1 were the
    // count.
    uint32_t wanted =
        (LowBits(max(min(count, int(capacity) - first), 0)) & ~LowBits(max(-first, 0))) << 2;
#pragma unroll 1
    for (int output = 0;; words = source.WordsAt(++output)) {
      const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
      int slot = first - 2 + kDartsPerOutput * output;
      asm("" : "+r"(slot));  // or the compiler works it out again for each store
#pragma unroll
      for (int i = 0; i < kDartsPerOutput; ++i) {
        const uint32_t entry = __byte_perm(pairs[i / 2], threadIdx.x, i % 2 ? 0x5432 : 0x5410);
        if (wanted >> i & 1) shared.list[slot + i] = entry;
      }
      if (!(wanted >>= kDartsPerOutput)) break;
    }
  }

  // Where `items` are few, 2^result threads take each.
  __device__ __forceinline__ uint32_t SlicesLog2(uint32_t items) const {
    const uint32_t most = kBlocks == Blocks::kCut
                              ? HighestSetBit(2 * max(painter.words_down, painter.words_across) - 1)
                              : block.most_slices_log2;
    return items - 1 < kRasterizeThreads / 2
               ? min(HighestSetBit(kRasterizeThreads) - HighestSetBit(2 * items - 1), most)
               : 0;
  }

  // Sets this thread's slice of the block at `position`, unless its segment has no such position.
  __device__ __forceinline__ void SetBlock(int segment_cell, uint32_t position,
                                           uint32_t slices) const {
    if (position >= geometry.segment_positions) return;
    const uint32_t slice = threadIdx.x & (slices - 1);
    if constexpr (kBlocks == Blocks::kCut) {
      const Box box = BoxOf(geometry, position);
      const int first = segment_cell + box.first;
      if (painter.IsSmall()) {
#pragma unroll 1
        for (uint32_t row = slice * painter.rows_per_word; row < box.rows;
             row += slices * painter.rows_per_word) {
          bits.Or32(first + row * painter.row_stride, painter.Pattern(box.run, box.rows - row));
        }
      } else {
        painter.Paint(box, first, bits.cells, slice, slices,
                      [&](int cell, uint32_t pattern) { bits.Or32(cell, pattern); });
      }
    } else {
      block.Rasterize<kBlocks == Blocks::kNested>(
          bits, segment_cell + geometry.CellOf(position, geometry.wrap_count), slice, slices);
    }
  }

  __device__ __forceinline__ void RasterizeList(uint32_t darts) const {
    const uint32_t shift = SlicesLog2(darts), within = (1u << shared.distribution.chunk_bits) - 1;
#pragma unroll 1
    for (uint32_t first = 0; first < darts; first += kRasterizeThreads) {
      const uint32_t i = first + (threadIdx.x >> shift);
      if (i < darts) {
        const uint32_t entry = shared.list[i];
        const auto chunk = shared.chunks[entry >> 16];
        SetBlock(chunk.segment_cell, chunk.position + (entry & within), 1u << shift);
      }
      __syncwarp();  // lanes that diverge in a loop of atomics do not reconverge by themselves
    }
  }

  // Counted chunks all hold four blocks, so nothing is listed.
  __device__ __forceinline__ void RasterizeCounted(uint32_t chunks) const {
    const uint32_t shift = SlicesLog2(chunks);
#pragma unroll 1
    for (uint32_t first = 0; first < chunks; first += kRasterizeThreads) {
      const uint32_t item = first + (threadIdx.x >> shift);
      PhiloxWords words = item < chunks ? Locate(item).WordsAt(0) : PhiloxWords{};
#pragma unroll 1
      for (uint32_t i = 0; i < 1u << kCountedChunkBits; ++i) {
        if (item < chunks) {
          const auto chunk = shared.chunks[threadIdx.x];
          SetBlock(chunk.segment_cell, CountedStart(geometry, chunk.position + i, words.x),
                   1u << shift);
        }
        words = {words.y, words.z, words.w, 0};
        __syncwarp();
      }
    }
    __syncthreads();
  }

  // With blocks of one cell, a dense chunk's starts are the very bits to set, so nothing is listed.
  __device__ __forceinline__ void RasterizeWords(uint32_t chunks) const {
#pragma unroll 1
    for (uint32_t first = 0; first < chunks; first += kRasterizeThreads) {
      if (first + threadIdx.x < chunks) {
        const uint32_t starts =
            DenseStarts(Locate(first + threadIdx.x), shared.distribution.threshold);
        const auto chunk = shared.chunks[threadIdx.x];
        bits.Or32(chunk.segment_cell + chunk.position,
                  starts & LowBits(geometry.segment_positions - chunk.position));
      }
      __syncwarp();
    }
    __syncthreads();
  }
};

}  // namespace dropblock::cuda
