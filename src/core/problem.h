// What a device is asked to do. The plugin validates and fills these; kernels see nothing else.
#pragma once

#include <cstddef>

#include "core/geometry.h"
#include "core/sequence.h"

namespace dropblock {

enum class DType { kFloat32, kFloat64, kFloat16 };  // numbered as in MXNet
enum class Normalize { kBatch, kSample, kExpected, kNone };

DROPBLOCK_INLINE constexpr size_t SizeOf(DType dtype) {
  return dtype == DType::kFloat16 ? 2 : dtype == DType::kFloat32 ? 4 : 8;
}

// As the first scale: the call changed nothing, and the rest of the state is unset. Any negative
// number means the same.
constexpr double kIdentity = -1;

// What forward leaves for backward: the packed mask (1 for kept, zero-padded to 16 bytes), and
// after it the scales.
struct State {
  uint32_t* mask;
  uint32_t cells;
  Divisor group_cells;  // cells that share one scale

  static constexpr size_t Bytes(uint32_t cells, uint32_t groups) {
    return MaskBytes(cells) + sizeof(double) * groups;
  }
  static constexpr size_t MaskBytes(uint32_t cells) { return 4 * size_t{MaskWords(cells)}; }
  DROPBLOCK_INLINE static constexpr uint32_t MaskWords(uint32_t cells) {
    return 4 * CeilDiv(cells, 128u);
  }
  DROPBLOCK_INLINE double* Scales() const {
    return reinterpret_cast<double*>(mask + MaskWords(cells));
  }
  DROPBLOCK_INLINE bool IsIdentity() const { return Scales()[0] < 0; }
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

// A small array of any element type, or none.
struct Numbers {
  void* data;
  DType dtype;
};

constexpr int kMaxGenerators = 16;

// How to draw a mask. All pointers are to the memory of the device that draws it.
struct Draw {
  Tensor tensor;
  uint64_t sample_offset;
  bool calibrate;
  Normalize normalize;

  double rate;
  Numbers rate_array;   // its one element replaces `rate`
  Numbers share_array;  // its one element multiplies that of `rate_array`

  // The key is `seed` plus one draw from each generator: a sum does not depend on their order.
  uint64_t seed;
  int generator_count;
  void* generators[kMaxGenerators];
  // Or it comes from `seed`'s sequence, at the place that this Counter holds and the call advances.
  Numbers counter;
  uint32_t device, rank;

  uint32_t* scratch;  // of ScratchBytes()

  // A mask until it is transposed, and one for the GPU to grow deep blocks in.
  size_t ScratchBytes() const {
    const int masks = tensor.IsPaintedTransposed() + (tensor.MostOverlap() > kDeepOverlap);
    return masks ? masks * State::MaskBytes(tensor.Cells()) + 8 : 0;
  }
};

// A mask that the caller packed. All but `mask`'s bits for cells are ignored.
struct Given {
  const uint8_t* mask;  // at any address
  Normalize normalize;
  double rate;
};

// A rate from an array cannot be refused in time, so it is clamped, and NaN counts as 0.
DROPBLOCK_INLINE double ClampRate(double rate) { return rate > 0 ? Min(rate, 1.0) : 0; }

DROPBLOCK_INLINE double ShareOfRate(double rate, double share) {
  return float(ClampRate(rate) * ClampRate(share));
}

DROPBLOCK_INLINE double ScaleOf(Normalize normalize, double rate, uint32_t cells, uint32_t kept) {
  if (normalize == Normalize::kNone) return 1;
  if (normalize == Normalize::kExpected) return rate < 1 ? 1 / (1 - rate) : 0;
  return kept ? double(cells) / kept : 0;
}

// A given mask that changes nothing does so bit for bit, as does a rate of 0.
DROPBLOCK_INLINE double FirstScaleOf(const Given& given, uint32_t cells, uint32_t kept) {
  const double scale = ScaleOf(given.normalize, given.rate, cells, kept);
  return kept == cells && scale == 1 ? kIdentity : scale;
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
  // Draws a mask into `state`, and copies it to `packed`. `draw` must have no rate array.
  void (*generate)(const Draw& draw, const State& state, uint8_t* packed, void* stream);
  // Copies a mask into `state`, and applies it.
  void (*adopt)(const Given& given, const State& state, const Pass& pass, void* stream);
  // Marks `state` as the identity, and applies that.
  void (*keep)(const State& state, const Pass& pass, void* stream);
  // Applies whatever another call left in `state`.
  void (*replay)(const State& state, const Pass& pass, void* stream);
  // Writes the mask in `state` as ones and zeros.
  void (*unpack)(const State& state, DType dtype, void* out, void* stream);
  // Copies to the host, and waits for that.
  void (*fetch)(void* host, const void* from, size_t bytes, void* stream);
  void (*clear)(void* array, size_t bytes, void* stream);
};

}  // namespace dropblock
