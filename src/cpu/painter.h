// Builds one tile of the mask: marks the first cell of each block, then grows the marks into
// blocks with shifts of the whole tile. Growing costs the same at any density and in any layout.
// The loops are plain so that each instruction set's entry point can inline and vectorise them.
#pragma once

#include <initializer_list>

#include "core/problem.h"
#include "core/starts.h"
#include "core/tile.h"

namespace dropblock::cpu {

struct Tile {
  const Geometry* geometry;
  const Law* law;
  uint64_t key;
  uint32_t begin, end;  // `begin` is a multiple of 128
  uint64_t* scratch;    // ScratchWords() long
  uint64_t* mask;       // of the whole tensor

  static size_t ScratchWords(uint32_t cells, uint32_t reach) {
    return 2 * ((size_t{cells} + reach) / 64 + 4);
  }
};

// Enough chunks to hide the generator's latency, few enough to stay in the L1 cache.
constexpr uint32_t kBatch = 64;
constexpr uint32_t kLanes = 8;

struct alignas(32) Counters {
  uint32_t chunk[kBatch], stream_low[kBatch], stream_high[kBatch];
};

struct alignas(32) Draws {
  uint32_t x[kBatch], y[kBatch], z[kBatch], w[kBatch];
};

// Philox for the counters from `begin` to `end`, which may be rounded outwards to kLanes.
using DrawBatch = void (*)(const Counters& counters, uint32_t begin, uint32_t end, uint32_t index,
                           uint64_t key, Draws* draws);

class Painter {
 public:
  DROPBLOCK_INLINE Painter(const Tile& tile, DrawBatch draw)
      : tile_(tile), geometry_(*tile.geometry), law_(*tile.law), draw_(draw) {
    const uint32_t unit_begin =
        geometry_.unit_cells.Divide(tile.begin) * geometry_.unit_cells.value;
    origin_ = (tile.begin - Min(geometry_.reach, tile.begin - unit_begin)) / 64 * 64;
    words_ = CeilDiv(tile.end - origin_, 64u);
    marks_ = tile.scratch;
    spare_ = marks_ + words_ + 1;  // the word in between takes the marks that miss the tile
  }

  DROPBLOCK_INLINE void Paint() {
    memset(marks_, 0, 8 * (size_t{words_} + 1));
    const TileSpans spans = SpansOfTile(geometry_, law_.chunk_bits, tile_.begin, tile_.end);
    for (const Span& span : {spans.head, spans.rest}) Queue(span);
    DrawQueued();

    Grow({geometry_.run, 1});
    for (const Steps& steps : geometry_.repeats) Grow(steps);

    const uint32_t skipped = (tile_.begin - origin_) / 64, words = words_ - skipped;
    const uint64_t* __restrict dropped = marks_ + skipped;
    uint64_t* __restrict kept = tile_.mask + tile_.begin / 64;
    for (size_t i = 0; i < words; ++i) kept[i] = ~dropped[i];
  }

 private:
  DROPBLOCK_INLINE void Queue(const Span& span) {
    for (uint32_t unit = span.first_unit; unit < span.first_unit + span.units; ++unit) {
      const uint64_t stream = geometry_.StreamOf(unit);
      const uint32_t offset = unit * geometry_.unit_cells.value - origin_;
      for (uint32_t line = 0; line < span.lines; ++line) {
        uint32_t chunk = span.FirstChunk(geometry_, law_.chunk_bits, line);
        for (uint32_t left = span.line_chunks; left;) {
          const size_t first = queued_, count = Min(left, kBatch - queued_);
          for (size_t i = first; i < first + count; ++i) {
            counters_.chunk[i] = chunk++;
            counters_.stream_low[i] = uint32_t(stream);
            counters_.stream_high[i] = uint32_t(stream >> 32);
            unit_offsets_[i] = offset;
          }
          left -= count;
          queued_ += count;
          if (queued_ == kBatch) DrawQueued();
        }
      }
    }
  }

  DROPBLOCK_INLINE void DrawQueued() {
    Mark(law_.regime == Regime::kDense ? ListDenseStarts() : ListSparseStarts());
    queued_ = 0;
  }

  // ForEachStart's sparse rule, without branches for the darts of a chunk's first draw.
  DROPBLOCK_INLINE size_t ListSparseStarts() {
    draw_(counters_, 0, queued_, 0, tile_.key, &draws_);
    uint32_t counts[kBatch];
    for (size_t i = 0; i < kBatch; ++i) {
      uint32_t count = 0;
      DROPBLOCK_UNROLL
      for (uint32_t k = 0; k <= kDartsInFirstDraw; ++k) count += draws_.x[i] < law_.tails[k];
      counts[i] = count;
    }
    const uint32_t bits = law_.chunk_bits, within = (1u << bits) - 1, queued = queued_;
    size_t listed = 0;
    uint8_t crowded[kBatch];
    uint32_t crowded_count = 0;
    for (size_t i = 0; i < queued; ++i) {
      const Lanes words = {draws_.y[i], draws_.y[i], draws_.z[i], draws_.z[i],
                           draws_.w[i], draws_.w[i], 0,           0};
      const Lanes darts = words >> Lanes{0, 16, 0, 16, 0, 16, 0, 16} & within;
      const Lanes positions = darts + (counters_.chunk[i] << bits);
      const Lanes offsets = Lanes{} + unit_offsets_[i];
      memcpy(positions_ + listed, &positions, sizeof(Lanes));
      memcpy(offsets_ + listed, &offsets, sizeof(Lanes));
      const bool is_crowded = counts[i] > kDartsInFirstDraw;
      listed += is_crowded ? 0 : counts[i];
      crowded[crowded_count] = uint8_t(i);
      crowded_count += is_crowded;
    }
    for (uint32_t k = 0; k < crowded_count; ++k) {
      const uint32_t i = crowded[k];
      const uint64_t stream = uint64_t{counters_.stream_high[i]} << 32 | counters_.stream_low[i];
      ForEachStart(law_, {tile_.key, stream, counters_.chunk[i]}, [&](uint32_t position) {
        positions_[listed] = position;
        offsets_[listed++] = unit_offsets_[i];
      });
    }
    return listed;
  }

  // DenseStarts, for kLanes chunks at a time.
  DROPBLOCK_INLINE size_t ListDenseStarts() {
    size_t listed = 0;
    for (uint32_t first = 0; first < queued_; first += kLanes) {
      uint32_t below[kLanes] = {}, undecided[kLanes];
      for (uint32_t& word : undecided) word = ~0u;
      uint32_t threshold = law_.threshold, any_undecided = 1;
      for (uint32_t index = 0; threshold && any_undecided; ++index, threshold <<= 4) {
        draw_(counters_, first, first + kLanes, index, tile_.key, &draws_);
        any_undecided = 0;
#pragma omp simd reduction(| : any_undecided)
        for (size_t lane = 0; lane < kLanes; ++lane) {
          const size_t i = first + lane;
          Comparison comparison{below[lane], undecided[lane]};
          comparison.Feed({draws_.x[i], draws_.y[i], draws_.z[i], draws_.w[i]}, threshold);
          below[lane] = comparison.below;
          undecided[lane] = comparison.undecided;
          any_undecided |= comparison.undecided;
        }
      }
      for (uint32_t i = first; i < Min(first + kLanes, queued_); ++i) {
        const uint32_t position = counters_.chunk[i] * 32, offset = unit_offsets_[i];
        if (geometry_.PositionsAreCells()) {
          MarkWord(offset + position,
                   below[i - first] & LowBits(geometry_.unit_positions - position));
          continue;
        }
        for (uint32_t starts = below[i - first]; starts; starts &= starts - 1) {
          positions_[listed] = position + LowestSetBit(starts);
          offsets_[listed++] = offset;
        }
      }
    }
    return listed;
  }

  // Marks 32 adjacent cells, of which some may lie before the origin.
  DROPBLOCK_INLINE void MarkWord(uint32_t cell, uint64_t word) {
    const uint32_t low = cell / 64, high = (cell + 64) / 64, shift = cell % 64;
    marks_[Min(low, words_)] |= word << shift;
    marks_[Min(high, words_)] |= word >> 1 >> (63 - shift);
  }

  DROPBLOCK_INLINE void Mark(size_t listed) {
    const uint32_t miss = 64 * words_;
    for (size_t i = 0; i < listed; ++i) {
      const uint32_t cell = offsets_[i] + geometry_.CellOf(positions_[i]);
      positions_[i] = Min(cell | (0 - uint32_t(positions_[i] >= geometry_.unit_positions)), miss);
    }
    uint64_t* marks = marks_;
    for (size_t i = 0; i < listed; ++i) {
      marks[positions_[i] / 64] |= uint64_t{1} << positions_[i] % 64;
    }
  }

  // Repeats every mark along one axis, doubling the copies in each sweep. A mark stands only
  // where a whole block fits, so nothing spills into the next row.
  DROPBLOCK_INLINE void Grow(Steps steps) {
    for (uint32_t copies = 1; copies < steps.count;) {
      const uint32_t more = Min(copies, steps.count - copies), distance = more * steps.stride;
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

  using Lanes = uint32_t __attribute__((vector_size(4 * kLanes)));

  const Tile tile_;
  const Geometry geometry_;
  const Law law_;
  const DrawBatch draw_;

  uint32_t origin_, words_;  // `marks_` holds the tile and the cells before it that reach into it
  uint64_t *marks_, *spare_;

  uint32_t queued_ = 0;
  Counters counters_{};
  uint32_t unit_offsets_[kBatch];  // a unit's first cell minus the origin, wrapped if negative
  Draws draws_{};
  uint32_t positions_[32 * kBatch], offsets_[32 * kBatch];
};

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
