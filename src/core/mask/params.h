// The parameters for the two ways to get a mask: drawing a random mask, or taking the user's. The
// operators validate and fill these structs. Every pointer in them points to memory of the device
// that receives the struct.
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

// On the portable path, MXNet does not tell an operator whether it is training. So the operator
// takes a last input, the noise, which is the output of a Dropout over ones. Every cell of the
// noise is 1 outside training, and is randomly 0 or 2 in training.
constexpr int kNoiseCells = 64;
DROPBLOCK_INLINE bool SaysTraining(const float* noise) { return noise[0] != 1; }

// Noise that lies in a GPU's memory, where the host could not read it without waiting. So the
// kernel itself decides whether the call drops, computes the random key, and counts the masks
// drawn.
struct GpuNoise {
  const float* cells;  // null if the host knows whether the call is training
  bool always;         // whether the call drops outside training too
  // The key is SequenceKey(seed, call + n, replica, rank), and `position` says what n is: the
  // noise's 64 random bits, or the count in `masks`. With kNoSequence, the seed is used as it is.
  enum { kNoSequence, kNoiseBits, kMasksCounted } position;
  uint64_t call;
  uint32_t replica;
  uint64_t* masks;  // if not null, the kernel adds 1 here for each mask that it draws
  // Whether a call that drops nothing outside training must still write a mask that keeps every
  // cell. Otherwise the call only marks the state as the identity.
  bool needs_mask;

  DROPBLOCK_INLINE bool IsIdle() const { return cells && !always && !SaysTraining(cells); }
};

struct MaskParams {
  Tensor tensor;
  uint64_t sample_offset;
  bool calibrate;
  Normalize normalize;

  double rate;  // if `tensor.count` is set, it only matters whether the rate is 0
  // These two arrays reach a kernel only on a GPU, where the host could not read them without
  // waiting.
  ScalarArray rate_array;   // its one element replaces `rate`
  ScalarArray share_array;  // its one element, a schedule's share, multiplies the rate

  // The mask's random key is `seed` plus one number from each generator. The numbers are added, so
  // that the key does not depend on the order of the generators.
  uint64_t seed;
  GpuGenerators generators;
  // If `counter` is set, it holds a SequenceCounter. The key is then the key at that place in
  // `seed`'s sequence, and the call advances the counter.
  ScalarArray counter;
  uint32_t device, rank;
  GpuNoise noise;

  uint32_t* scratch;  // temporary memory of ScratchBytes() bytes

  // Returns the distribution of block starts for `rate`. It ignores `rate_array`.
  StartDistribution Distribution() const {
    if (tensor.count && rate > 0) return {SamplingMethod::kCounted, kCountedChunkBits, 0, {}};
    return SolveDistribution(MakePlane(tensor, calibrate), float(rate));
  }

  // Returns the size of the temporary memory that drawing needs: room for a mask before it is
  // transposed, and for a mask that the GPU dilates (see cuda/draw/dilate.cuh).
  size_t ScratchBytes() const {
    const int masks = tensor.IsDrawnTransposed() + tensor.OverlapsDeeply();
    return masks ? masks * MaskState::MaskBytes(tensor.Cells()) + 8 : 0;
  }
};

// Clamps a rate to between 0 and 1, and turns NaN into 0. A rate that comes from an array is read
// too late for a bad value to be refused.
DROPBLOCK_INLINE double ClampRate(double rate) { return rate > 0 ? Min(rate, 1.0) : 0; }

DROPBLOCK_INLINE double ShareOfRate(double rate, double share) {
  return float(ClampRate(rate) * ClampRate(share));
}

// A packed mask from the user.
struct UserMask {
  const uint8_t* bits;  // may be unaligned, and its padding may hold anything
  Normalize normalize;
  double rate;  // used only with Normalize::kExpected
  GpuNoise noise;
};

// Returns the first scale of the state for a user's mask. If the mask changes nothing, the result
// is kIdentity, so that the data is passed on bit for bit.
DROPBLOCK_INLINE double FirstScaleOf(const UserMask& mask, uint32_t cells, uint32_t kept) {
  const double scale = ScaleOf(mask.normalize, mask.rate, cells, kept);
  return kept == cells && scale == 1 ? kIdentity : scale;
}

}  // namespace dropblock
