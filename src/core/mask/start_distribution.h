// Turns a drop rate into gamma, the chance that a position starts a block, and turns gamma into the
// table from which the starts are sampled.
//
// This is part of the stored mask format (docs/mask-format.md), so the floating-point operations
// here and their order must never change. Build without fused multiply-add, or devices will
// disagree.
#pragma once

#include "core/arithmetic.h"

namespace dropblock {

// Describes how many block positions cover each cell of one spatial axis. The outermost cell at end
// i lies under ends[i] positions, and each cell further in lies under one more, up to depth - 1.
// The `plateau` cells in the middle each lie under `depth` positions.
struct Cover {
  uint32_t depth, plateau, ends[2];

  DROPBLOCK_INLINE uint32_t CellsUnder(uint32_t positions) const {
    return positions < depth ? (positions >= ends[0]) + (positions >= ends[1]) : plateau;
  }
};

// Everything about a plane that gamma depends on. Gamma's only other input is the rate.
struct Plane {
  // The covers are sorted by depth. SumOverAxis gets the deepest, because it needs only logarithmic
  // time.
  Cover covers[3];
  // These three are the numbers in the paper's formula for gamma, which applies without
  // `calibrate`.
  uint32_t cells, block_cells, positions;
  uint32_t calibrate;
};

enum class SamplingMethod : uint32_t {
  kNothing,     // no block can start
  kSparse,      // each chunk gets a Poisson number of darts: random positions that start blocks
  kDense,       // the random numbers of 32 positions are compared with a threshold at once
  kEverything,  // every cell is dropped
  kCounted,     // each plane gets a fixed number of blocks
};

constexpr uint32_t kCountedChunkBits = 2;  // one Philox output of four words places four blocks

constexpr uint32_t kMaxDarts = 30;  // four Philox outputs hold a count and 30 darts

// The rule for sampling the starts of blocks. Starts are sampled a chunk at a time. A chunk is a
// run of consecutive positions, or with kCounted a run of consecutive blocks.
struct StartDistribution {
  SamplingMethod method;
  uint32_t chunk_bits;        // a chunk holds 2^chunk_bits positions or blocks
  uint32_t threshold;         // for kDense: 2^32 times gamma
  uint32_t tails[kMaxDarts];  // for kSparse: 2^32 times the chance of more than i darts
};

// Computes `sum` = x + x^2 + ... + x^terms, and `power` = x^terms.
struct Series {
  double sum = 0, power = 1;

  DROPBLOCK_INLINE Series(double x, uint32_t terms) {
    for (int bit = terms ? int(HighestSetBit(terms)) : -1; bit >= 0; --bit) {
      sum = sum + sum * power;
      power = power * power;
      if (terms >> bit & 1) {
        power = power * x;
        sum = sum + power;
      }
    }
  }
};

// Returns the sum of x^k over an axis's cells, where k is the number of positions that cover a
// cell.
DROPBLOCK_INLINE double SumOverAxis(double x, const Cover& cover) {
  const Series whole(x, cover.depth - 1);
  double ramps = 0;
  DROPBLOCK_ROLLED
  for (int i = 0; i < 2; ++i) {
    const uint32_t end = i ? cover.ends[1] : cover.ends[0];
    ramps = ramps +
            (end == 1 ? whole.sum : Series(x, end - 1).power * Series(x, cover.depth - end).sum);
  }
  return ramps + cover.plateau * (whole.power * x);
}

// Whether this gamma drops at most `rate` of the cells, on average. A cell under k positions is
// kept with chance (1 - gamma)^k. Only sums and products of non-negative numbers are rounded, so
// the answer is monotonic in gamma, and every kind of search finds the same boundary.
DROPBLOCK_INLINE bool DropsAtMost(const Plane& plane, float gamma, float rate) {
  const Cover a = plane.covers[0], b = plane.covers[1];
  const double spared = 1.0 - gamma;
  double kept = 0, x = 1;
  for (uint32_t i = 1; i <= a.depth; ++i) {
    x = x * spared;
    double y = 1;
    for (uint32_t j = 1; j <= b.depth; ++j) {
      y = y * x;
      const uint32_t weight = a.CellsUnder(i) * b.CellsUnder(j);
      if (weight) kept = kept + weight * SumOverAxis(y, plane.covers[2]);
    }
  }
  return kept >= plane.cells * (1.0 - rate);
}

constexpr uint32_t kBitsOfOne = 0x3F800000;  // non-negative floats are ordered as their bits

// Returns gamma. Without calibration it comes from the paper's formula. With calibration it is the
// largest gamma that drops at most `rate` of the cells, on average. `search(holds)` must return the
// largest number below kBitsOfOne for which `holds` is true.
template <typename Search>
DROPBLOCK_INLINE float SolveGamma(const Plane& plane, float rate, Search search) {
  if (!plane.calibrate) {
    const float gamma = double(rate) * plane.cells / (double(plane.block_cells) * plane.positions);
    // With large centred blocks, this formula can pile thousands of blocks on a cell. Once even a
    // corner cell expects 32 blocks, its chance to be kept is about 1e-14. Gamma then becomes 1,
    // which drops everything without drawing any block.
    double on_corner = gamma;
    for (const Cover& cover : plane.covers) on_corner = on_corner * cover.ends[1];
    return on_corner < 32 ? gamma : 1;
  }
  if (rate == 0 || rate == 1) return rate;
  return BitCast<float>(
      search([&](uint32_t bits) { return DropsAtMost(plane, BitCast<float>(bits), rate); }));
}

DROPBLOCK_INLINE void FillDistribution(float gamma, StartDistribution* distribution) {
  if (gamma == 0 || gamma >= 1) {
    distribution->method = gamma == 0 ? SamplingMethod::kNothing : SamplingMethod::kEverything;
    return;
  }
  if (gamma >= 0.125f) {
    distribution->method = SamplingMethod::kDense;
    distribution->chunk_bits = 5;
    distribution->threshold = uint32_t(gamma * 0x1p32);
    return;
  }
  distribution->method = SamplingMethod::kSparse;
  // A chunk is sized to expect four to eight starts, which two Philox outputs nearly always hold.
  const uint32_t bits = Min(129 - (BitCast<uint32_t>(gamma) >> 23), 16u);
  distribution->chunk_bits = bits;

  // A Poisson number of darts, at a mean of -ln(1 - gamma) per position, hits each position
  // independently with chance gamma.
  double mean = 0;
  DROPBLOCK_UNROLL
  for (int i = 16; i >= 1; --i) mean = (mean + 1.0 / i) * gamma;
  mean = mean * (1u << bits);

  double term = 1.0 - gamma;
  for (uint32_t i = 0; i < bits; ++i) term = term * term;
  double tail = 1;
  DROPBLOCK_UNROLL
  for (uint32_t i = 0; i < kMaxDarts; ++i) {
    tail = tail - term;
    distribution->tails[i] = tail > 0 ? uint32_t(tail * 0x1p32) : 0;
    term = term * (mean * (1.0 / (i + 1)));
  }
}

// Returns the distribution for a rate that is known on the host. Each thread caches its recent
// results.
StartDistribution SolveDistribution(const Plane& plane, float rate);

}  // namespace dropblock
