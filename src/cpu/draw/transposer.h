// Transposes a mask's bits: to[sample][cell][channel] = from[sample][channel][cell].
//
// Transposer works on eight squares of 32x32 bits at a time, one in each lane of a vector.
#pragma once

#include "core/mask/transpose.h"

namespace dropblock::cpu {

struct Transposition {
  const uint8_t* from;  // must be readable for 8 bytes past its end
  uint32_t* to;
  uint32_t channels, plane_cells;
  // The job covers the cells whose index, sample * plane_cells + cell, lies in this range. `begin`
  // is a multiple of 32, so that no two threads write to the same word.
  uint32_t begin, end;
};

class Transposer {
 public:
  DROPBLOCK_INLINE explicit Transposer(const Transposition& job) : job_(job) {}

  DROPBLOCK_INLINE void Run() {
    const uint32_t channels = job_.channels, plane = job_.plane_cells;
    if (channels % 32) {
      const size_t first = job_.begin * channels / 32;
      memset(job_.to + first, 0, 4 * (CeilDiv(job_.end * channels, 32u) - first));
    }
    for (uint32_t place = job_.begin; place < job_.end;) {
      const uint32_t sample = place / plane, cell = place % plane;
      const uint32_t cells = Min(Min(plane - cell, job_.end - place), 32u);
      for (uint32_t channel = 0; channel < channels; channel += 32) {
        Read((sample * channels + channel) * plane + cell,
             {place * channels + channel, Min(channels - channel, 32u), cells});
        if (++count_ == kSquares) Write();
      }
      place += cells;
    }
    Write();
  }

 private:
  static constexpr uint32_t kSquares = 8;
  using Row = uint32_t __attribute__((vector_size(4 * kSquares), may_alias));

  struct Square {
    uint32_t target, channels, cells;
  };

  DROPBLOCK_INLINE void Read(size_t source, Square square) {
    const uint8_t* from = job_.from;
    const size_t lane = count_, plane = job_.plane_cells;
    squares_[lane] = square;
    for (size_t i = 0; i < square.channels; ++i, source += plane) {
      uint64_t bits;
      memcpy(&bits, from + source / 8, sizeof(bits));
      rows_[i][lane] = uint32_t(bits >> source % 8);
    }
  }

  DROPBLOCK_INLINE void Write() {
    TransposeSquare(reinterpret_cast<Row(&)[32]>(rows_));
    uint32_t* to = job_.to;
    const size_t channels = job_.channels;
    for (size_t lane = 0; lane < count_; ++lane) {
      const Square square = squares_[lane];
      if (channels % 32 == 0) {
        uint32_t* word = to + square.target / 32;
        for (size_t i = 0; i < square.cells; ++i) word[i * (channels / 32)] = rows_[i][lane];
        continue;
      }
      for (size_t i = 0, cell = square.target; i < square.cells; ++i, cell += channels) {
        const uint64_t bits = uint64_t{rows_[i][lane] & LowBits(square.channels)} << cell % 32;
        to[cell / 32] |= uint32_t(bits);
        to[(cell + square.channels - 1) / 32] |= uint32_t(bits >> 32);
      }
    }
    count_ = 0;
  }

  const Transposition job_;
  uint32_t count_ = 0;
  Square squares_[kSquares];
  alignas(Row) uint32_t rows_[32][kSquares] = {};
};

}  // namespace dropblock::cpu
