// The parsed arguments that decide a mask, and how they turn a shape into a Tensor.
#pragma once

#include "ops/operator.h"

namespace dropblock::ops {

// How much a node drops. It is read from `p`, `keep_prob` or `count`, or else is the default of
// `p`.
class DropRate {
 public:
  explicit DropRate(const AttributeReader& reader);

  bool IsGiven() const { return is_given_; }
  // Returns the fraction dropped. With a count, it returns 1 if anything is dropped, or else 0.
  double Value() const { return count_ ? *count_ > 0 : keep_prob_ ? 1 - *keep_prob_ : p_; }
  std::optional<uint64_t> Count() const { return count_; }
  // Returns the argument in the form that the user gave, such as "keep_prob=0.9".
  std::string Describe() const;

  // Warns once if `p` is above 0.5. The user may mean the fraction kept, which is how the earlier
  // in-tree operator took `p` (see docs/migrating.md).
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
  // `sizes` must have passed CheckShape, and must hold at least one cell.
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
