#include "ops/options.h"

#include <algorithm>
#include <cstdio>

#include "ops/arguments.h"
#include "ops/inference.h"

namespace dropblock::ops {
namespace {

constexpr int kMinRank = 3, kMaxRank = 5;
int RankOf(int layout) { return kMinRank + layout % 3; }

std::string FormatNumber(double value) {
  char text[32] = {};
  snprintf(text, sizeof(text), "%g", value);
  std::replace(text, std::end(text), ',', '.');  // the locale may print a decimal comma
  return text;
}

std::string FormatNumbers(const std::vector<double>& values) {
  std::string text;
  for (double value : values) text += (text.empty() ? "(" : ", ") + FormatNumber(value);
  return text + ")";
}

template <typename T>
T ForAxis(const std::vector<T>& one_or_each, int axis) {
  return one_or_each[one_or_each.size() == 1 ? 0 : axis];
}

// Returns share * extent, rounded half up and at least 1. The extra 0.000001 makes it round as the
// decimal product would: in binary, 0.29 * 50 falls just short of 14.5.
int64_t CellsOfShare(double share, uint32_t extent) {
  return Max<int64_t>(share * extent + 0.500001, 1);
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
      count_(reader.Unsigned(kCount, "an integer from 0 to 65535", 65535)),
      is_given_(reader.IsGiven(kP) || keep_prob_ || count_) {
  reader.RefuseTogether(kP, kKeepProb);
  reader.RefuseTogether(kP, kCount);
  reader.RefuseTogether(kKeepProb, kCount);
}

std::string DropRate::Describe() const {
  if (count_) return "count=" + std::to_string(*count_);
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
      block_fraction(reader.Shares(kBlockFraction, kMaxRank - 2)),
      block(block_fraction && !reader.IsGiven(kBlockSize)
                ? Sizes()
                : *reader.Integers(kBlockSize, "a positive integer, or one per spatial axis",
                                   IsBlock)),
      edges(Edges(*reader.Choice(kEdges))),
      shared_axes(*reader.Integers(kAxes, "a tuple of axes of data",
                                   [](const Sizes& axes) { return AreAxes(axes, kMaxRank); })),
      layout(reader.Choice(kLayout)),
      calibrate(reader.Flag(kCalibrate)),
      seed(reader.Unsigned(kSeed)),
      sample_offset(*reader.Unsigned(kSampleOffset)),
      salt(*reader.Unsigned(kSalt)) {
  reader.RefuseTogether(kBlockSize, kBlockFraction);
}

void MaskOptions::CheckShape(const Sizes& sizes) const {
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
  if (block_fraction && block_fraction->size() > 1 && int(block_fraction->size()) != rank - 2) {
    mismatch("block_fraction=" + FormatNumbers(*block_fraction));
  }
  if (!AreAxes(shared_axes, rank)) mismatch("axes=" + FormatTuple(shared_axes));

  if ((edges == Edges::kInside && !rate.Count()) || !IsKnown(sizes) || !CountCells(sizes)) return;
  constexpr uint64_t kLimit = uint64_t{1} << 31;
  const Tensor tensor = TensorOf(sizes);
  if (tensor.Planes() * tensor.PlanePositions() >= kLimit) {
    mismatch("edges='uniform', with 2**31 or more places for a block in a sample,");
  }
  if (uint64_t{tensor.count} * tensor.batch.extent * tensor.channel.extent >= kLimit) {
    mismatch(rate.Describe() + ", which makes 2**31 or more blocks,");
  }
}

MaskOptions MaskOptions::WithBlock(const Sizes& other) const {
  MaskOptions options = *this;
  if (!block_fraction && !other.empty()) options.block = other;
  return options;
}

bool MaskOptions::ChannelsLast() const { return layout >= 3; }

bool MaskOptions::MayNeedScratch() const {
  double cells = 1;
  for (int64_t size : block.size() == 1 ? Sizes(kMaxRank - 2, block[0]) : block) cells *= size;
  return ChannelsLast() || block_fraction || cells > kDeepOverlap;
}

Tensor MaskOptions::TensorOf(const Sizes& sizes) const {
  const int rank = sizes.size();
  Tensor::Axis axes[kMaxRank];
  for (int i = 0; i < rank; ++i) axes[i].extent = sizes[i];
  for (int64_t axis : shared_axes) axes[axis < 0 ? axis + rank : axis].shared = true;

  Tensor tensor;
  tensor.channels_last = ChannelsLast();
  tensor.edges = edges;
  tensor.count = rate.Count().value_or(0);
  tensor.batch = axes[0];
  tensor.channel = axes[tensor.channels_last ? rank - 1 : 1];
  for (int i = 0; i < rank - 2; ++i) {
    Tensor::Axis& axis = tensor.spatial[kMaxRank - rank + i];
    axis = axes[i + (tensor.channels_last ? 1 : 2)];
    const int64_t size =
        block_fraction ? CellsOfShare(ForAxis(*block_fraction, i), axis.extent) : ForAxis(block, i);
    axis.block = Min<int64_t>(size, axis.extent);
  }
  return tensor;
}

}  // namespace dropblock::ops
