// What a device is asked to do. The plugin validates and fills these; kernels see nothing else.
#pragma once

#include <cstddef>

#include "core/geometry.h"

namespace dropblock {

enum class DType { kFloat32, kFloat64, kFloat16 };  // numbered as in MXNet
enum class Normalize { kBatch, kSample, kExpected, kNone };

DROPBLOCK_INLINE constexpr size_t SizeOf(DType dtype) {
  return dtype == DType::kFloat16 ? 2 : dtype == DType::kFloat32 ? 4 : 8;
}

// The start of the state that forward leaves for backward.
struct Header {
  uint32_t identity;  // nonzero: the call changed nothing, and the rest of the state is unset
  // The GPU's kernels pass these on to each other.
  Law law;
  uint64_t key;
  unsigned long long tally;
  double rate;
};
static_assert(sizeof(Header) == 128, "the mask after it should start a GPU cache line");

// The state: a header, the packed mask (1 for kept, zero-padded to 16 bytes), and the scales.
struct State {
  Header* header;
  uint32_t cells;
  Divisor group_cells;  // cells that share one scale

  static constexpr size_t Bytes(uint32_t cells, uint32_t groups) {
    return sizeof(Header) + 4 * size_t{MaskWords(cells)} + sizeof(double) * groups;
  }
  DROPBLOCK_INLINE static constexpr uint32_t MaskWords(uint32_t cells) {
    return 4 * CeilDiv(cells, 128u);
  }
  DROPBLOCK_INLINE uint32_t* Mask() const { return reinterpret_cast<uint32_t*>(header + 1); }
  DROPBLOCK_INLINE double* Scales() const {
    return reinterpret_cast<double*>(Mask() + MaskWords(cells));
  }
  DROPBLOCK_INLINE bool HasOneScale() const { return group_cells.value == cells; }
  DROPBLOCK_INLINE uint32_t Groups() const { return group_cells.Divide(cells); }
};

// One pass over the tensor: out = in * scale where kept, and 0 elsewhere.
struct Pass {
  DType dtype;
  const void* in;
  void* out;  // may be `in`
  bool accumulate;
};

constexpr int kMaxGenerators = 16;

// How to draw a mask. All pointers are to the memory of the device that draws it.
struct Draw {
  Geometry geometry;
  Plane plane;
  Normalize normalize;

  double rate;
  const void* rate_array;  // when not null, its one element replaces `rate`
  DType rate_dtype;

  // The key is `seed` plus one draw from each generator. A sum does not depend on their order.
  uint64_t seed;
  int generator_count;
  void* generators[kMaxGenerators];
};

// A rate from an array cannot be refused in time, so it is clamped, and NaN counts as 0.
DROPBLOCK_INLINE double ClampRate(double rate) { return rate > 0 ? Min(rate, 1.0) : 0; }

DROPBLOCK_INLINE double ScaleOf(Normalize normalize, double rate, uint32_t cells, uint32_t kept) {
  if (normalize == Normalize::kNone) return 1;
  if (normalize == Normalize::kExpected) return rate < 1 ? 1 / (1 - rate) : 0;
  return kept ? double(cells) / kept : 0;
}

// The bits of mask word `word` that stand for cells from `begin` to `end`, which it overlaps.
DROPBLOCK_INLINE uint32_t BitsInRange(uint32_t word, uint32_t begin, uint32_t end) {
  const uint32_t first = 32 * word;
  return LowBits(end - first) & ~LowBits(begin - Min(begin, first));
}

// One device's kernels. `stream` is a cudaStream_t, and unused on the CPU.
struct Device {
  // Draws a mask into `state`, and applies it.
  void (*drop)(const Draw& draw, const State& state, const Pass& pass, void* stream);
  // Marks `state` as the identity, and applies that.
  void (*keep)(const State& state, const Pass& pass, void* stream);
  // Applies whatever `drop` or `keep` left in `state`.
  void (*replay)(const State& state, const Pass& pass, void* stream);
  // Writes the mask in `state` as ones and zeros.
  void (*unpack)(const State& state, DType dtype, void* out, void* stream);
};

}  // namespace dropblock
