// GPUDropblock's arguments, and what they make of a shape.
#pragma once

#include "core/problem.h"
#include "plugin/operator.h"

namespace dropblock::plugin {

struct Options {
  explicit Options(const Attributes& attributes);

  // Refuses a rank that the operator, or these options, cannot take.
  void CheckRank(const Sizes& sizes) const;
  // `sizes` must have passed CheckRank, and hold a cell.
  Tensor Describe(const Sizes& sizes) const;

  bool ChannelsLast() const;

  double rate;
  bool use_rate;  // the rate is the second input
  bool auxiliary_rate;
  Sizes block;
  bool always;
  Sizes shared_axes;
  std::optional<int> layout;
  Normalize normalize;
  bool calibrate;
  std::optional<uint64_t> seed;
  uint64_t sample_offset;
  bool output_mask;
};

// Where the one warning about a high `p` goes. By default it is printed.
void SetWarningHandler(void (*handler)(const char* message));

}  // namespace dropblock::plugin
