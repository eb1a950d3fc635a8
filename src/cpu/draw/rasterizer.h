// Draws one tile of a mask on the CPU: mask = ~dilate(starts, block). A tile is a range of cells in
// memory order. docs/mask-format.md defines positions, starts, chunks and darts, and
// core/mask/geometry.h defines segments.
//
// Rasterizer marks the first cell of each block, and then dilates the marks into blocks by shifting
// the whole tile, which costs the same at any density and in any layout. If blocks may overhang the
// map, it marks all their cells directly instead. The loops use no intrinsics, so that the compiler
// vectorises them for each instruction set that inlines them.
#pragma once

#include <initializer_list>

#include "core/mask/starts.h"
#include "core/mask/state.h"
#include "core/mask/tile.h"
#include "cpu/draw/box_marker.h"

namespace dropblock::cpu {

struct Tile {
  const Geometry* geometry;
  const StartDistribution* distribution;
  uint64_t key;
  uint32_t begin, end;  // the tile's cells; `begin` is a multiple of 128
  uint64_t* scratch;    // room for ScratchWords() words
  uint64_t* mask;       // the mask of the whole tensor

  static size_t ScratchWords(uint32_t cells, uint32_t reach) {
    return 2 * ((size_t{cells} + reach) / 64 + 4);
  }
};

// The number of chunks that are sampled together. It is large enough to hide the generator's
// latency, and small enough that the batch stays in the L1 cache.
constexpr uint32_t kBatch = 64;
constexpr uint32_t kLanes = 8;

struct alignas(32) PhiloxCounters {
  uint32_t chunk[kBatch], stream_low[kBatch], stream_high[kBatch];
};

struct alignas(32) PhiloxOutputs {
  uint32_t x[kBatch], y[kBatch], z[kBatch], w[kBatch];
};

// A function that computes Philox output number `index` of each of the first `count` chunks in
// `counters`. It may round `count` up to a multiple of kLanes.
using PhiloxBatch = void (*)(const PhiloxCounters& counters, uint32_t count, uint32_t index,
                             uint64_t key, PhiloxOutputs* outputs);

class Rasterizer {
 public:
  DROPBLOCK_INLINE Rasterizer(const Tile& tile, PhiloxBatch philox)
      : tile_(tile), geometry_(*tile.geometry), distribution_(*tile.distribution), philox_(philox) {
    const uint32_t segment_begin =
        geometry_.segment_cells.Divide(tile.begin) * geometry_.segment_cells.value;
    origin_ = (tile.begin - Min(geometry_.reach, tile.begin - segment_begin)) / 64 * 64;
    words_ = CeilDiv(tile.end - origin_, 64u);
    marks_ = tile.scratch;
    spare_ = marks_ + words_ + 1;  // marks that miss the tile go to the word in between
  }

  DROPBLOCK_INLINE void Rasterize() {
    memset(marks_, 0, 8 * (size_t{words_} + 1));
    const TileSpans spans = SpansOfTile(geometry_, distribution_, tile_.begin, tile_.end);
    for (const ChunkSpan& span : {spans.head, spans.rest}) Queue(span);
    SampleQueued();

    if (!geometry_.overhangs) {
      for (const Repeats& repeats : geometry_.block) Dilate(repeats);
    }

    const uint32_t skipped = (tile_.begin - origin_) / 64, words = words_ - skipped;
    const uint64_t* __restrict dropped = marks_ + skipped;
    uint64_t* __restrict kept = tile_.mask + tile_.begin / 64;
    for (size_t i = 0; i < words; ++i) kept[i] = ~dropped[i];
  }

 private:
  DROPBLOCK_INLINE void Queue(const ChunkSpan& span) {
    for (uint32_t segment = span.first_segment; segment < span.first_segment + span.segments;
         ++segment) {
      const uint64_t stream = geometry_.StreamOf(segment);
      const uint32_t offset = segment * geometry_.segment_cells.value - origin_;
      for (uint32_t chunk = span.first_chunk, left = span.chunks; left;) {
        const size_t first = queued_, count = Min(left, kBatch - queued_);
        for (size_t i = first; i < first + count; ++i) {
          counters_.chunk[i] = chunk++;
          counters_.stream_low[i] = uint32_t(stream);
          counters_.stream_high[i] = uint32_t(stream >> 32);
          segment_offsets_[i] = offset;
        }
        left -= count;
        queued_ += count;
        if (queued_ == kBatch) SampleQueued();
      }
    }
  }

  DROPBLOCK_INLINE void SampleQueued() {
    const size_t listed = distribution_.method == SamplingMethod::kSparse  ? ListSparseStarts()
                          : distribution_.method == SamplingMethod::kDense ? ListDenseStarts()
                                                                           : ListCountedStarts();
    if (geometry_.overhangs) {
      BoxMarker(geometry_, marks_, words_).Mark(positions_, offsets_, listed);
    } else {
      Mark(listed);
    }
    queued_ = 0;
  }

  // Lists the starts of the queued chunks in `positions_` and `offsets_`, by ForEachDart's rule,
  // and returns their number. The darts in a chunk's first two Philox outputs are listed without a
  // branch. The rare chunk that has more darts is sampled again afterwards, by ForEachDart itself.
  DROPBLOCK_INLINE size_t ListSparseStarts() {
    constexpr uint32_t kMost = kDartsInFirstOutput + kDartsPerOutput;
    PhiloxOutputs &first = outputs_[0], &second = outputs_[1];
    philox_(counters_, queued_, 0, tile_.key, &first);
    philox_(counters_, queued_, 1, tile_.key, &second);
    uint32_t counts[kBatch];
    for (size_t i = 0; i < kBatch; ++i) {
      uint32_t count = 0;
      DROPBLOCK_UNROLL
      for (uint32_t k = 0; k <= kMost; ++k) count += first.x[i] < distribution_.tails[k];
      counts[i] = count;
    }
    // pairs[i] holds chunk i's darts, two in each word, in the order in which they are thrown.
    uint32_t pairs[kBatch][kLanes];
    for (size_t i = 0; i < kBatch; ++i) {
      pairs[i][0] = first.y[i], pairs[i][1] = first.z[i], pairs[i][2] = first.w[i];
      pairs[i][3] = second.x[i], pairs[i][4] = second.y[i], pairs[i][5] = second.z[i];
      pairs[i][6] = second.w[i], pairs[i][7] = 0;
    }
    const uint32_t bits = distribution_.chunk_bits, within = (1u << bits) - 1, queued = queued_;
    size_t listed = 0;
    uint8_t crowded[kBatch];
    uint32_t crowded_count = 0;
    for (size_t i = 0; i < queued; ++i) {
      using Dart = uint16_t __attribute__((may_alias));
      const Dart* darts = reinterpret_cast<const Dart*>(pairs[i]);
      const uint32_t position = counters_.chunk[i] << bits, offset = segment_offsets_[i];
#pragma omp simd
      for (size_t k = 0; k < 2 * kLanes; ++k) {
        positions_[listed + k] = position + (darts[k] & within);
        offsets_[listed + k] = offset;
      }
      const bool is_crowded = counts[i] > kMost;
      listed += is_crowded ? 0 : counts[i];
      crowded[crowded_count] = uint8_t(i);
      crowded_count += is_crowded;
    }
    for (uint32_t k = 0; k < crowded_count; ++k) {
      const uint32_t i = crowded[k];
      const uint64_t stream = uint64_t{counters_.stream_high[i]} << 32 | counters_.stream_low[i];
      ForEachDart(distribution_, {tile_.key, stream, counters_.chunk[i]}, [&](uint32_t position) {
        positions_[listed] = position;
        offsets_[listed++] = segment_offsets_[i];
      });
    }
    return listed;
  }

  // Lists the starts of the queued chunks by DenseStarts' rule, and returns how many it listed. If
  // the rows of positions are long, it marks the starts directly and lists none.
  DROPBLOCK_INLINE size_t ListDenseStarts() {
    PhiloxOutputs& outputs = outputs_[0];
    uint32_t below[kBatch] = {}, undecided[kBatch];
    for (uint32_t i = 0; i < kBatch; ++i) undecided[i] = i < queued_ ? ~0u : 0;
    uint32_t threshold = distribution_.threshold, any_undecided = 1;
    for (uint32_t index = 0; threshold && any_undecided; ++index, threshold <<= 4) {
      philox_(counters_, queued_, index, tile_.key, &outputs);
      any_undecided = 0;
      for (size_t i = 0; i < kBatch; ++i) {
        Comparison comparison{below[i], undecided[i]};
        comparison.Feed({outputs.x[i], outputs.y[i], outputs.z[i], outputs.w[i]}, threshold);
        below[i] = comparison.below;
        undecided[i] = comparison.undecided;
        any_undecided |= comparison.undecided;
      }
    }
    // Marking a row at a time pays only if rows hold many starts.
    const bool by_rows = !geometry_.overhangs && geometry_.position_stride == 1 &&
                         (geometry_.wrap_count == 0 || geometry_.wraps[0].period.value >= 16);
    size_t listed = 0;
    for (uint32_t i = 0; i < queued_; ++i) {
      const uint32_t position = counters_.chunk[i] * 32, offset = segment_offsets_[i];
      if (by_rows) {
        MarkRows(offset, position, below[i] & LowBits(geometry_.segment_positions - position));
        continue;
      }
      // This writes eight entries at a time. Writing a few too many is cheaper than a branch for
      // each entry.
      size_t at = listed;
      listed += __builtin_popcount(below[i]);
      for (uint32_t starts = below[i]; starts; at += kLanes) {
        DROPBLOCK_UNROLL
        for (size_t k = 0; k < kLanes; ++k, starts &= starts - 1) {
          positions_[at + k] = position + LowestSetBit(starts | 1u << 31);
          offsets_[at + k] = offset;
        }
      }
    }
    return listed;
  }

  // Lists the starts of the queued chunks by CountedStart's rule, and returns their number.
  DROPBLOCK_INLINE size_t ListCountedStarts() {
    PhiloxOutputs& outputs = outputs_[0];
    philox_(counters_, queued_, 0, tile_.key, &outputs);
    const size_t queued = queued_;
    uint32_t place = 0;  // which of a chunk's four blocks is being listed
    for (const uint32_t* words : {outputs.x, outputs.y, outputs.z, outputs.w}) {
#pragma omp simd
      for (size_t i = 0; i < queued; ++i) {
        const uint32_t block = (counters_.chunk[i] << kCountedChunkBits) + place;
        positions_[place * queued + i] = CountedStart(geometry_, block, words[i]);
        offsets_[place * queued + i] = segment_offsets_[i];
      }
      ++place;
    }
    return place * queued;
  }

  // Marks the starts of one dense chunk, where bit i of `starts` stands for `position` + i. Blocks
  // at adjacent positions in a row start at adjacent cells, so a row's bits are marked together.
  DROPBLOCK_INLINE void MarkRows(uint32_t offset, uint32_t position, uint64_t starts) {
    if (geometry_.wrap_count == 0) return MarkWord(offset + position, starts);
    const Divisor row = geometry_.wraps[0].period;
    for (uint32_t length = (row.Divide(position) + 1) * row.value - position; starts;
         length = row.value) {
      length = Min(length, 32u);
      MarkWord(offset + geometry_.CellOf(position, geometry_.wrap_count), starts & LowBits(length));
      starts >>= length;
      position += length;
    }
  }

  // ORs the 32 bits of `word` into the marks, from `cell` on. Some of those cells may lie before
  // `origin_`, and their bits go to the spare word after the marks.
  DROPBLOCK_INLINE void MarkWord(uint32_t cell, uint64_t word) {
    const uint32_t low = cell / 64, high = (cell + 64) / 64, shift = cell % 64;
    marks_[Min(low, words_)] |= word << shift;
    marks_[Min(high, words_)] |= word >> 1 >> (63 - shift);
  }

  // Turns the listed positions into cells, and sets their bits.
  DROPBLOCK_INLINE void Mark(size_t listed) {
    const uint32_t miss = 64 * words_;
    // The compiler makes a copy of the inner loop for each number of wraps (see Geometry::CellOf).
    // That number is a constant in each copy, which lets the copy be vectorised.
    DROPBLOCK_UNROLL
    for (uint32_t wraps = 0; wraps <= 3; ++wraps) {
      if (wraps != geometry_.wrap_count) continue;
      for (size_t i = 0; i < listed; ++i) {
        const uint32_t cell = offsets_[i] + geometry_.CellOf(positions_[i], wraps);
        const uint32_t past_the_end = 0 - uint32_t(positions_[i] >= geometry_.segment_positions);
        positions_[i] = Min(cell | past_the_end, miss);
      }
    }
    uint64_t* marks = marks_;
    VisitInTurns(listed,
                 [&](size_t i) { marks[positions_[i] / 64] |= uint64_t{1} << positions_[i] % 64; });
  }

  // Repeats every mark along one axis, doubling the copies in each sweep. A mark stands only
  // where a whole block fits, so nothing spills into the next row.
  DROPBLOCK_INLINE void Dilate(Repeats repeats) {
    for (uint32_t copies = 1; copies < repeats.count;) {
      const uint32_t more = Min(copies, repeats.count - copies), distance = more * repeats.stride;
      const size_t words = words_, back = distance / 64, shift = distance % 64;
      if (back >= words) return;
      uint64_t* __restrict from = marks_;
      uint64_t* __restrict to = spare_;
      memcpy(to, from, 8 * back);
      to[back] = from[back] | from[0] << shift;
      for (size_t i = back + 1; i < words; ++i) {
        to[i] = from[i] | from[i - back] << shift | from[i - back - 1] >> 1 >> (63 - shift);
      }
      marks_ = to;
      spare_ = from;
      copies += more;
    }
  }

  const Tile tile_;
  const Geometry geometry_;
  const StartDistribution distribution_;
  const PhiloxBatch philox_;

  // `marks_` has `words_` words, with a bit for each cell from cell `origin_` on. It covers the
  // tile, and the cells before the tile at which a block that reaches into the tile can start.
  uint32_t origin_, words_;
  uint64_t *marks_, *spare_;

  uint32_t queued_ = 0;
  PhiloxCounters counters_{};
  // For each queued chunk, this holds the first cell of the chunk's segment, minus `origin_`.
  uint32_t segment_offsets_[kBatch];
  PhiloxOutputs outputs_[2] = {};
  uint32_t positions_[32 * kBatch], offsets_[32 * kBatch];
};

// Returns the number of set bits among the cells from `begin` to `end`.
DROPBLOCK_INLINE uint32_t CountKept(const uint32_t* mask, uint32_t begin, uint32_t end) {
  const uint32_t first = begin / 32, last = (end - 1) / 32;
  uint32_t kept = __builtin_popcount(mask[first] & BitsInRange(first, begin, end));
  if (first == last) return kept;
  size_t word = first + 1;
  for (; word + 2 <= last; word += 2) {
    uint64_t pair;
    memcpy(&pair, mask + word, sizeof(pair));
    kept += __builtin_popcountll(pair);
  }
  for (; word <= last; ++word) {
    kept += __builtin_popcount(mask[word] & BitsInRange(word, begin, end));
  }
  return kept;
}

}  // namespace dropblock::cpu
