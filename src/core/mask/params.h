// The two ways to get a mask: drawing one, or taking the user's. The operators validate and fill
// these. All pointers are to the memory of the device that gets them.
#pragma once

#include "core/dtype.h"
#include "core/mask/geometry.h"
#include "core/mask/sequence.h"
#include "core/mask/state.h"

namespace dropblock {

constexpr int kMaxGenerators = 16;

// Philox generators in a GPU's memory. Each has a 128-bit counter, and a 64-bit key that lies
// `key_offset` bytes after it.
struct GpuGenerators {
  int count;
  uint32_t key_offset;
  void* counters[kMaxGenerators];
};

// The portable path's last input, a Dropout over ones: all 1 outside training, and else 0 or 2.
constexpr int kNoiseCells = 64;
DROPBLOCK_INLINE bool SaysTraining(const float* noise) { return noise[0] != 1; }

// Noise in a GPU's memory, which the host could not read without waiting. So the kernel decides
// whether the call drops, finishes the key, and counts the mask.
struct GpuNoise {
  const float* cells;  // null where the host knows the mode
  bool always;
  // What is added to `call`, for the key SequenceKey(seed, call, replica, rank).
  enum { kNoSequence, kNoiseBits, kMasksCounted } position;
  uint64_t call;
  uint32_t replica;
  uint64_t* masks;  // counted here, if not null
  bool needs_mask;  // outside training: keep every cell, and do not just mark the identity

  DROPBLOCK_INLINE bool IsIdle() const { return cells && !always && !SaysTraining(cells); }
};

struct MaskParams {
  Tensor tensor;
  uint64_t sample_offset;
  bool calibrate;
  Normalize normalize;

  double rate;  // with a count of blocks, only whether it is 0 matters
  // On a GPU only, where the host could not read them without waiting.
  ScalarArray rate_array;   // its one element replaces `rate`
  ScalarArray share_array;  // its one element multiplies that of `rate_array`

  // The key is `seed` plus one number from each generator. A sum does not depend on their order.
  uint64_t seed;
  GpuGenerators generators;
  // Or the key is that of `seed`'s sequence at this SequenceCounter, which the call advances.
  ScalarArray counter;
  uint32_t device, rank;
  GpuNoise noise;

  uint32_t* scratch;  // of ScratchBytes()

  // For `rate`.
  StartDistribution Distribution() const {
    if (tensor.count && rate > 0) return {SamplingMethod::kCounted, kCountedChunkBits, 0, {}};
    return SolveDistribution(MakePlane(tensor, calibrate), float(rate));
  }

  // Room for a mask before it is transposed, and for one that the GPU dilates.
  size_t ScratchBytes() const {
    const int masks = tensor.IsDrawnTransposed() + tensor.OverlapsDeeply();
    return masks ? masks * MaskState::MaskBytes(tensor.Cells()) + 8 : 0;
  }
};

// A rate from an array cannot be refused in time, so it is clamped, and NaN counts as 0.
DROPBLOCK_INLINE double ClampRate(double rate) { return rate > 0 ? Min(rate, 1.0) : 0; }

DROPBLOCK_INLINE double ShareOfRate(double rate, double share) {
  return float(ClampRate(rate) * ClampRate(share));
}

// A packed mask from the user.
struct UserMask {
  const uint8_t* bits;  // at any address; the padding may hold anything
  Normalize normalize;
  double rate;  // for Normalize::kExpected
  GpuNoise noise;
};

// A mask that changes nothing becomes the identity, and so leaves the data bit for bit.
DROPBLOCK_INLINE double FirstScaleOf(const UserMask& mask, uint32_t cells, uint32_t kept) {
  const double scale = ScaleOf(mask.normalize, mask.rate, cells, kept);
  return kept == cells && scale == 1 ? kIdentity : scale;
}

}  // namespace dropblock
