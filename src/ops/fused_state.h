// The arguments and the layout of the state that the fused operator and its backward operator
// share. A term is one of the fused operator's inputs, `lhs` or `rhs`, after any DropBlock on it.
#pragma once

#include "ops/calls.h"
#include "ops/inference.h"

namespace dropblock::ops {

// The choices are in the order of Activation::Kind.
inline const Argument kActivation{
    "activation", "string", "none", nullptr, {"none", "relu", "leaky", "clip"}};
// Says where the activation applies: to one term's input, or to the sum of the terms.
inline const Argument kActivates{"activates", "string", "sum", nullptr, {"lhs", "rhs", "sum"}};
inline const Argument kSlope{"slope", "float", "0"};
inline const Argument kLow{"a_min", "float", "0"}, kHigh{"a_max", "float", "0"};
inline const Argument kHasRhs{"has_rhs", "boolean", "False"};
// These tell the backward operator whether each term's state has a scale for each sample.
inline const Argument kTermPerSample[kMostTerms] = {{"lhs.per_sample", "boolean", "False"},
                                                    {"rhs.per_sample", "boolean", "False"}};

// The layout of the fused operator's hidden output. That output holds a MaskState for each term,
// even for a term without a DropBlock. With a leaky ReLU, one more MaskState follows, which records
// the signs of the ReLU's input.
struct FusedState {
  int terms;
  bool per_sample[kMostTerms + 1] = {};
  Activation activation;
  // The term that is given to the kernels first. They can apply an activation only to the input of
  // their first term.
  int first_term;

  explicit FusedState(const AttributeReader& reader) : terms(1 + reader.Flag(kHasRhs)) {
    const auto kind = Activation::Kind(*reader.Choice(kActivation));
    const int activated = *reader.Choice(kActivates);
    const bool is_first = kind != Activation::kNone && activated < terms;
    const auto number = [&](const Argument& argument) { return float(*reader.Number(argument)); };
    activation = {kind, is_first, false, number(kSlope), number(kLow), number(kHigh)};
    first_term = is_first ? activated : 0;
  }

  bool HasSigns() const { return activation.kind == Activation::kLeaky; }

  // Returns the word at which a term's MaskState begins. The signs count as term number `terms`.
  int64_t Offset(int term, const Sizes& data) const {
    int64_t offset = 0;
    for (int i = 0; i < term; ++i) {
      offset += CeilDiv<int64_t>(StateWords(data, per_sample[i]), 4) * 4;
    }
    return offset;
  }

  int64_t Words(const Sizes& data) const { return Offset(terms + HasSigns(), data); }
  Shape ShapeFor(const Sizes& data) const { return Sizes{Words(data)}; }

  // Returns a term's MaskState within `whole`, the hidden output. `data` must hold at least one
  // cell.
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
