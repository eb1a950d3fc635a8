// The parsed arguments that decide a mask, and what they make of a shape.
#pragma once

#include "ops/operator.h"

namespace dropblock::ops {

// From `p`, `keep_prob` or `count`, or else p's default.
class DropRate {
 public:
  explicit DropRate(const AttributeReader& reader);

  bool IsGiven() const { return is_given_; }
  // With a count, 1 or 0: whether anything is dropped.
  double Value() const { return count_ ? *count_ > 0 : keep_prob_ ? 1 - *keep_prob_ : p_; }
  std::optional<uint64_t> Count() const { return count_; }
  std::string Describe() const;  // as it was given

  // The earlier in-tree operator took `p` as the fraction kept.
  void WarnIfHigh() const;

 private:
  double p_;
  std::optional<double> keep_prob_;
  std::optional<uint64_t> count_;
  bool is_given_;
};

// `mode` must be a ModeArgument.
inline bool IsAlways(const AttributeReader& reader, const Argument& mode) {
  return reader.Choice(mode) == 1;
}

struct MaskOptions {
  explicit MaskOptions(const AttributeReader& reader);

  // Refuses a shape that the operator, or these options, cannot take. Sizes may be unknown.
  void CheckShape(const Sizes& sizes) const;
  // `sizes` must have passed CheckShape, and hold a cell.
  Tensor TensorOf(const Sizes& sizes) const;

  MaskOptions WithBlock(const Sizes& other) const;

  bool ChannelsLast() const;
  // Whether MaskParams::ScratchBytes can be above 0, for any shape.
  bool MayNeedScratch() const;

  DropRate rate;
  std::optional<std::vector<double>> block_fraction;
  Sizes block;  // empty where `block_fraction` decides
  Edges edges;
  Sizes shared_axes;
  std::optional<int> layout;  // an index into kLayout's choices
  bool calibrate;
  std::optional<uint64_t> seed;
  uint64_t sample_offset, salt;
};

}  // namespace dropblock::ops
