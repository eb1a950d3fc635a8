// The arguments that the operators share, and what they make of a shape.
#pragma once

#include "core/problem.h"
#include "plugin/operator.h"

namespace dropblock::plugin {

// `p` or `keep_prob`, or neither.
struct Amount {
  explicit Amount(AttributeReader& reader);

  bool IsGiven() const { return p || keep_prob; }
  double Rate() const { return keep_prob ? 1 - *keep_prob : p.value_or(0.5); }
  std::string Describe() const;  // as it was given

  // Once per process: the earlier in-tree operator took `p` as the fraction kept.
  void WarnIfHigh() const;

  std::optional<double> p, keep_prob;
};

// Whether `mode` is 'always'.
bool ReadAlways(AttributeReader& reader, bool otherwise);
Normalize ReadNormalize(AttributeReader& reader);

// All that decides a mask.
struct MaskOptions {
  explicit MaskOptions(AttributeReader& reader);

  // Refuses a rank that the operator, or these options, cannot take.
  void CheckRank(const Sizes& sizes) const;
  // `sizes` must have passed CheckRank, and hold a cell.
  Tensor Describe(const Sizes& sizes) const;

  MaskOptions WithBlock(const Sizes& other) const;

  bool ChannelsLast() const;
  // Whether a Draw may, whatever the shape.
  bool MayNeedScratch() const;

  Amount amount;
  Sizes block;
  Sizes shared_axes;
  std::optional<int> layout;
  bool calibrate;
  std::optional<uint64_t> seed;
  uint64_t sample_offset;
};

// Where warnings go. By default they are printed.
void SetWarningHandler(void (*handler)(const char* message));

// For the operators' help.
namespace help {

constexpr Argument kP{"p", "float, optional, default=0.5",
                      "The expected fraction of cells dropped, 0 to 1."};
constexpr Argument kKeepProb{"keep_prob", "float, optional", "1 - p. Give at most one of the two."};
constexpr Argument kBlockSize{
    "block_size", "int or tuple of int, optional, default=3",
    "The size of a block, or one size per spatial axis. Clipped to the map."};
constexpr Argument kAxes{"axes", "tuple of int, optional, default=()",
                         "Axes of data along which one mask is shared."};
constexpr Argument kLayout{"layout", "{'NCW', 'NCHW', 'NCDHW', 'NWC', 'NHWC', 'NDHWC'}, optional",
                           "The order of data's axes. By default channels come first."};
constexpr Argument kNormalize{
    "normalize", "{'batch', 'sample', 'expected', 'none'}, optional, default='batch'",
    "Scale by cells / kept cells of the tensor or of each sample, by 1 / (1 - p), or not."};
constexpr Argument kCalibrate{
    "calibrate", "boolean, optional, default=True",
    "False takes the paper's formula, which ignores overlap and drops less than p."};
constexpr Argument kSeed{"seed", "int, optional",
                         "0 to 2**64 - 1. Fixes the mask. Without it, mx.random.seed governs."};
constexpr Argument kSampleOffset{
    "sample_offset", "int, optional, default=0",
    "The index of data's first sample in a larger batch, whose mask is then sliced."};

}  // namespace help
}  // namespace dropblock::plugin
