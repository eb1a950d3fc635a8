// What the fused operator and its gradient agree on.
#pragma once

#include "ops/calls.h"
#include "ops/inference.h"

namespace dropblock::ops {

// The choices are in the order of Activation::Kind.
inline const Argument kActivation{
    "activation", "string", "none", nullptr, {"none", "relu", "leaky", "clip"}};
// What the activation takes: a term's input, or the sum of the terms.
inline const Argument kActivates{"activates", "string", "sum", nullptr, {"lhs", "rhs", "sum"}};
inline const Argument kSlope{"slope", "float", "0"};
inline const Argument kLow{"a_min", "float", "0"}, kHigh{"a_max", "float", "0"};
inline const Argument kHasRhs{"has_rhs", "boolean", "False"};
// For backward, as kPerSample.
inline const Argument kTermPerSample[kMostTerms] = {{"lhs.per_sample", "boolean", "False"},
                                                    {"rhs.per_sample", "boolean", "False"}};

// The hidden output holds a MaskState for each term, also for one without a layer, and after those
// one for a leaky ReLU's signs.
struct FusedState {
  int terms;
  bool per_sample[kMostTerms + 1] = {};
  Activation activation;
  int first_term;  // the one that a pass takes first, as that alone can have an activation

  explicit FusedState(const AttributeReader& reader) : terms(1 + reader.Flag(kHasRhs)) {
    const auto kind = Activation::Kind(*reader.Choice(kActivation));
    const int activated = *reader.Choice(kActivates);
    const bool is_first = kind != Activation::kNone && activated < terms;
    const auto number = [&](const Argument& argument) { return float(*reader.Number(argument)); };
    activation = {kind, is_first, false, number(kSlope), number(kLow), number(kHigh)};
    first_term = is_first ? activated : 0;
  }

  bool HasSigns() const { return activation.kind == Activation::kLeaky; }

  // The word at which a term's MaskState begins. The signs count as term number `terms`.
  int64_t Offset(int term, const Sizes& data) const {
    int64_t offset = 0;
    for (int i = 0; i < term; ++i) {
      offset += CeilDiv<int64_t>(StateWords(data, per_sample[i]), 4) * 4;
    }
    return offset;
  }

  int64_t Words(const Sizes& data) const { return Offset(terms + HasSigns(), data); }
  Shape ShapeFor(const Sizes& data) const { return Sizes{Words(data)}; }

  // `data` must hold a cell.
  MaskState Of(int term, const Array& whole, const Array& data) const {
    RequireWords(whole, Words(data.sizes), data.sizes);
    return StateAt(static_cast<uint32_t*>(whole.data) + Offset(term, data.sizes), data.sizes,
                   per_sample[term]);
  }

  MaskState SignsOf(const Array& whole, const Array& data) const {
    return HasSigns() ? Of(terms, whole, data) : MaskState{};
  }
};

}  // namespace dropblock::ops
