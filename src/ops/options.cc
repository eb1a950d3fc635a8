#include "ops/options.h"

#include <algorithm>
#include <cstdio>

#include "ops/arguments.h"

namespace dropblock::ops {
namespace {

constexpr int kMinRank = 3, kMaxRank = 5;
int RankOf(int layout) { return kMinRank + layout % 3; }

std::string FormatNumber(double value) {
  char text[32] = {};
  snprintf(text, sizeof(text), "%g", value);
  std::replace(text, std::end(text), ',', '.');  // the locale's decimal comma
  return text;
}

bool IsBlock(const Sizes& sizes) {
  return !sizes.empty() && sizes.size() <= kMaxRank - 2 &&
         *std::min_element(sizes.begin(), sizes.end()) >= 1;
}

bool AreAxes(const Sizes& axes, int rank) {
  return std::all_of(axes.begin(), axes.end(),
                     [&](int64_t axis) { return axis >= -rank && axis < rank; });
}

}  // namespace

DropRate::DropRate(const AttributeReader& reader)
    : p_(*reader.Fraction(kP)),
      keep_prob_(reader.Fraction(kKeepProb)),
      is_given_(reader.IsGiven(kP)) {
  if (is_given_ && keep_prob_) {
    Refuse("give p or keep_prob, not both; got p=" + FormatNumber(p_) +
           " and keep_prob=" + FormatNumber(*keep_prob_));
  }
  is_given_ = is_given_ || keep_prob_;
}

std::string DropRate::Describe() const {
  return keep_prob_ ? "keep_prob=" + FormatNumber(*keep_prob_) : "p=" + FormatNumber(p_);
}

void DropRate::WarnIfHigh() const {
  if (p_ <= 0.5) return;
  WarnOnce(
      kP.name,
      "GPUDropblock: " + Describe() +
          " is the fraction dropped. The earlier in-tree operator took p as the fraction kept; if "
          "that is what you mean, pass keep_prob=" +
          FormatNumber(p_) + " instead.");
}

MaskOptions::MaskOptions(const AttributeReader& reader)
    : rate(reader),
      block(*reader.Integers(kBlockSize, "a positive integer, or one per spatial axis", IsBlock)),
      shared_axes(*reader.Integers(kAxes, "a tuple of axes of data",
                                   [](const Sizes& axes) { return AreAxes(axes, kMaxRank); })),
      layout(reader.Choice(kLayout)),
      calibrate(reader.Flag(kCalibrate)),
      seed(reader.Unsigned(kSeed)),
      sample_offset(*reader.Unsigned(kSampleOffset)),
      salt(*reader.Unsigned(kSalt)) {}

void MaskOptions::CheckRank(const Sizes& sizes) const {
  const int rank = sizes.size();
  const auto mismatch = [&](const std::string& argument) {
    Refuse(argument + " does not fit data of shape " + FormatTuple(sizes));
  };
  if (rank < kMinRank || rank > kMaxRank) {
    Refuse("data must have 3, 4 or 5 dimensions, got shape " + FormatTuple(sizes));
  }
  if (layout && RankOf(*layout) != rank) {
    mismatch(std::string("layout='") + kLayout.choices[*layout] + "'");
  }
  if (block.size() > 1 && int(block.size()) != rank - 2) {
    mismatch("block_size=" + FormatTuple(block));
  }
  if (!AreAxes(shared_axes, rank)) mismatch("axes=" + FormatTuple(shared_axes));
}

MaskOptions MaskOptions::WithBlock(const Sizes& other) const {
  MaskOptions options = *this;
  options.block = other;
  return options;
}

bool MaskOptions::ChannelsLast() const { return layout >= 3; }

bool MaskOptions::MayNeedScratch() const {
  double cells = 1;
  for (int64_t size : block.size() == 1 ? Sizes(kMaxRank - 2, block[0]) : block) cells *= size;
  return ChannelsLast() || cells > kDeepOverlap;
}

Tensor MaskOptions::TensorOf(const Sizes& sizes) const {
  const int rank = sizes.size();
  Tensor::Axis axes[kMaxRank];
  for (int i = 0; i < rank; ++i) axes[i].extent = sizes[i];
  for (int64_t axis : shared_axes) axes[axis < 0 ? axis + rank : axis].shared = true;

  Tensor tensor;
  tensor.channels_last = ChannelsLast();
  tensor.batch = axes[0];
  tensor.channel = axes[tensor.channels_last ? rank - 1 : 1];
  for (int i = 0; i < rank - 2; ++i) {
    Tensor::Axis& axis = tensor.spatial[kMaxRank - rank + i];
    axis = axes[i + (tensor.channels_last ? 1 : 2)];
    axis.block = Min<int64_t>(block[block.size() == 1 ? 0 : i], axis.extent);
  }
  return tensor;
}

}  // namespace dropblock::ops
