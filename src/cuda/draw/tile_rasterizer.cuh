// Draws one tile of a mask, which is a range of cells in memory order. One thread block samples the
// starts of the dropped blocks that reach the tile, and sets those blocks' bits.
// docs/mask-format.md defines positions, starts, chunks and darts, and core/mask/geometry.h defines
// segments.
#pragma once

#include "core/mask/boxes.h"
#include "core/mask/starts.h"
#include "core/mask/tile.h"
#include "cuda/draw/block_pattern.cuh"

namespace dropblock::cuda {

// With 512 threads the barriers take longer, and the kernel measures 1 to 2 microseconds slower.
constexpr uint32_t kRasterizeThreads = 256;
// The length of the list of darts. Each thread adds the darts of one chunk in a round. A sparse
// chunk holds at most 8.6 darts on average, so ten entries for each thread are nearly always
// enough.
constexpr uint32_t kListCapacity = 10 * kRasterizeThreads;

// How a dropped block's bits are set: by one loop over a BlockPattern (kFlat), by nested loops over
// the pattern (kNested), or as a box that is cut at the map's edges (kCut).
enum class Blocks { kFlat, kNested, kCut };
using TilePainter = BoxPainter<uint32_t, 32>;

// A thread block's shared memory, besides the tile.
struct TileShared {
  double rate;  // The rate is kept here because registers are scarce.
  StartDistribution distribution;
  // Whether this thread block had to compute `distribution`, because the cache lacked it.
  bool is_new_distribution;
  uint64_t key;
  SequenceCounter counter;
  TileSpans spans;
  uint32_t thrown;  // the number of darts in all rounds so far
  struct alignas(8) {
    uint32_t position;  // the chunk's first position in its segment, or its first counted block
    int segment_cell;   // the first cell of the chunk's segment, counted from the tile's start
  } chunks[kRasterizeThreads];
  // Each entry holds an index into `chunks` in its high half, and a dart in its low half.
  uint32_t list[kListCapacity];
};

// Sets the bits of all dropped blocks that reach a tile. Chunks hold unequal numbers of darts, so a
// thread that set only its own chunk's blocks would idle most of the time. Instead, in each round
// every thread samples one chunk and adds its darts to a shared list, and then the threads share
// out that list evenly. The starts of a dense chunk are listed as if they were darts.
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
    // The tile's darts are numbered across all rounds. `done` counts the darts whose blocks have
    // been set, and `place` is the number of this thread's first dart in the current round.
    uint32_t done = 0, place = 0, item = threadIdx.x;
    bool repeat = false;  // whether the round must run again, as its darts overflowed the list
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

  // Returns the source of random words for the tile's chunk number `item`, and describes that chunk
  // in this thread's entry of `shared.chunks`.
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

  // Returns a chunk's number of darts, which is the number of `tails` above its first random word.
  // The tails are in falling order, so this is a binary search.
  __device__ __forceinline__ uint32_t CountDarts(uint32_t word) const {
    uint32_t count = 0;
#pragma unroll
    for (uint32_t step = 16; step; step /= 2) {
      const uint32_t last = count + step - 1;
      if ((step > 1 || last < kMaxDarts) && word < shared.distribution.tails[last]) count += step;
    }
    return count;
  }

  // Samples a chunk by the rule of DenseStarts or of ForEachDart, and adds its darts to
  // `shared.list`. The list has room for the `capacity` darts from number `done` on. Darts with
  // higher numbers are left until the round is repeated.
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
    // Bit i says whether to list the 16-bit half number i of the chunk's random words. Halves 0 and
    // 1 are not darts, since they gave the count.
    uint32_t wanted =
        (LowBits(max(min(count, int(capacity) - first), 0)) & ~LowBits(max(-first, 0))) << 2;
#pragma unroll 1
    for (int output = 0;; words = source.WordsAt(++output)) {
      const uint32_t pairs[] = {words.x, words.y, words.z, words.w};
      int slot = first - 2 + kDartsPerOutput * output;
      // This keeps `slot` in a register. The compiler would otherwise recompute it for each store.
      asm("" : "+r"(slot));
#pragma unroll
      for (int i = 0; i < kDartsPerOutput; ++i) {
        const uint32_t entry = __byte_perm(pairs[i / 2], threadIdx.x, i % 2 ? 0x5432 : 0x5410);
        if (wanted >> i & 1) shared.list[slot + i] = entry;
      }
      if (!(wanted >>= kDartsPerOutput)) break;
    }
  }

  // Returns the base-2 logarithm of the number of threads that share each of `items` items. When
  // there are far fewer items than threads, each thread sets only a slice of a block's bits.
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

  // Sets the blocks when `count` fixes their number on each plane. Every chunk then holds four
  // blocks, so the threads have equal work without the list.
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

  // Sets dense blocks of one cell each. A chunk's starts are then exactly the bits to set, so the
  // list is not needed.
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
