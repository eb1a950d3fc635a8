#include "plugin/options.h"

#include <algorithm>
#include <atomic>
#include <cstdio>

namespace dropblock::plugin {
namespace {

constexpr int kMinRank = 3, kMaxRank = 5;
const std::initializer_list<const char*> kLayouts = {"NCW", "NCHW", "NCDHW",
                                                     "NWC", "NHWC", "NDHWC"};
int RankOf(int layout) { return kMinRank + layout % 3; }

std::atomic<void (*)(const char*)> warning_handler{
    [](const char* message) { fprintf(stderr, "Warning: %s\n", message); }};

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

// None means the default, but here it reads like "none at all".
void WarnOnceIfNone(const AttributeReader& reader, const char* name, const char* meaning,
                    std::atomic_flag& warned) {
  if (!reader.IsNone(name) || warned.test_and_set()) return;
  warning_handler.load()((std::string(name) + "=None means " + meaning).c_str());
}

}  // namespace

void SetWarningHandler(void (*handler)(const char*)) { warning_handler = handler; }

Amount::Amount(AttributeReader& reader)
    : p(reader.Fraction("p")), keep_prob(reader.Fraction("keep_prob")) {
  if (p && keep_prob) {
    Refuse("give p or keep_prob, not both; got p=" + FormatNumber(*p) +
           " and keep_prob=" + FormatNumber(*keep_prob));
  }
}

std::string Amount::Describe() const {
  return keep_prob ? "keep_prob=" + FormatNumber(*keep_prob) : "p=" + FormatNumber(Rate());
}

void Amount::WarnIfHigh() const {
  static std::atomic_flag warned = ATOMIC_FLAG_INIT;
  if (!(p > 0.5) || warned.test_and_set()) return;
  const std::string message =
      "GPUDropblock: " + Describe() +
      " is the fraction dropped. The earlier in-tree operator took p as the fraction kept; if "
      "that is what you mean, pass keep_prob=" +
      FormatNumber(*p) + " instead.";
  warning_handler.load()(message.c_str());
}

bool ReadAlways(AttributeReader& reader, bool otherwise) {
  return reader.Choice("mode", {"training", "always"}).value_or(otherwise);
}

Normalize ReadNormalize(AttributeReader& reader) {
  static std::atomic_flag warned = ATOMIC_FLAG_INIT;
  WarnOnceIfNone(reader, "normalize", "'batch'; for no scaling, pass normalize='none'", warned);
  return Normalize(reader.Choice("normalize", {"batch", "sample", "expected", "none"}).value_or(0));
}

MaskOptions::MaskOptions(AttributeReader& reader) : amount(reader) {
  static std::atomic_flag warned[] = {ATOMIC_FLAG_INIT, ATOMIC_FLAG_INIT};
  WarnOnceIfNone(reader, "block_size", "3; to drop nothing, pass p=0", warned[0]);
  WarnOnceIfNone(reader, "calibrate", "True; for the paper's formula, pass False", warned[1]);
  block = reader.Integers("block_size", "a positive integer, or one per spatial axis", IsBlock)
              .value_or(Sizes{3});
  shared_axes = reader
                    .Integers("axes", "a tuple of axes of data",
                              [](const Sizes& axes) { return AreAxes(axes, kMaxRank); })
                    .value_or(Sizes{});
  layout = reader.Choice("layout", kLayouts);
  calibrate = reader.Flag("calibrate").value_or(true);
  seed = reader.Unsigned("seed");
  sample_offset = reader.Unsigned("sample_offset").value_or(0);
}

void MaskOptions::CheckRank(const Sizes& sizes) const {
  const int rank = sizes.size();
  const auto mismatch = [&](const std::string& argument) {
    Refuse(argument + " does not fit data of shape " + FormatTuple(sizes));
  };
  if (rank < kMinRank || rank > kMaxRank) {
    Refuse("data must have 3, 4 or 5 dimensions, got shape " + FormatTuple(sizes));
  }
  if (layout && RankOf(*layout) != rank) {
    mismatch(std::string("layout='") + kLayouts.begin()[*layout] + "'");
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

Tensor MaskOptions::Describe(const Sizes& sizes) const {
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

}  // namespace dropblock::plugin
