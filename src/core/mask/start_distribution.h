// From a drop rate to gamma, the chance that a position starts a block, and on to the table from
// which starts are sampled. Part of the stored mask format (docs/mask-format.md): every
// floating-point operation here, and their order, is fixed. Build without fused multiply-add, or
// devices will disagree.
#pragma once

#include "core/arithmetic.h"

namespace dropblock {

// How many block positions cover the cells of one spatial axis. From each end, the cells lie under
// end, end + 1, ... depth - 1 positions. The `plateau` cells in the middle lie under `depth`.
struct Cover {
  uint32_t depth, plateau, ends[2];

  DROPBLOCK_INLINE uint32_t CellsUnder(uint32_t positions) const {
    return positions < depth ? (positions >= ends[0]) + (positions >= ends[1]) : plateau;
  }
};

// All that gamma depends on, besides the rate.
struct Plane {
  Cover covers[3];  // ascending: SumOverAxis takes the last, in logarithmic time
  uint32_t cells, block_cells, positions;  // as the formula without calibration counts them
  uint32_t calibrate;
};

enum class SamplingMethod : uint32_t {
  kNothing,     // no block can start
  kSparse,      // a Poisson number of darts per chunk, each marking a start
  kDense,       // 32 positions compared with a threshold at once
  kEverything,  // every cell is dropped
  kCounted,     // a fixed number of blocks on each plane
};

constexpr uint32_t kCountedChunkBits = 2;  // a Philox output places four blocks

constexpr uint32_t kMaxDarts = 30;  // four Philox outputs hold a count and 30 darts

struct StartDistribution {
  SamplingMethod method;
  uint32_t chunk_bits;        // a chunk is 2^chunk_bits consecutive positions, or counted blocks
  uint32_t threshold;         // dense: 2^32 times gamma
  uint32_t tails[kMaxDarts];  // sparse: 2^32 times the chance of more than i darts
};

// x + x^2 + ... + x^terms, and its last term.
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

// The sum of x^k over an axis's cells, where k positions cover a cell.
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

// The paper's gamma, or if calibrated, the largest that drops at most `rate`. `search(holds)` must
// return the largest number below kBitsOfOne for which `holds` is true.
template <typename Search>
DROPBLOCK_INLINE float SolveGamma(const Plane& plane, float rate, Search search) {
  if (!plane.calibrate) {
    const float gamma = double(rate) * plane.cells / (double(plane.block_cells) * plane.positions);
    // Large centred blocks can be piled thousands deep by this formula. Once even a corner expects
    // 32, its chance to be kept is 1e-14, and nothing needs drawing.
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

// For a rate that is known on the host. Each thread caches its recent results.
StartDistribution SolveDistribution(const Plane& plane, float rate);

}  // namespace dropblock
