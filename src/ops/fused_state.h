// What the fused operator and its gradient agree on.
#pragma once

#include "ops/calls.h"
#include "ops/inference.h"

namespace dropblock::ops {

inline const Argument kRelu{"relu", "boolean", "False"};
inline const Argument kHasRhs{"has_rhs", "boolean", "False"};
// For backward, as kPerSample.
inline const Argument kTermPerSample[kMostTerms] = {{"lhs.per_sample", "boolean", "False"},
                                                    {"rhs.per_sample", "boolean", "False"}};

// The hidden output holds a MaskState for each term, also for one without a layer.
struct FusedState {
  int terms;
  bool per_sample[kMostTerms];

  // The word at which a term's MaskState begins. That of term number `terms` is the size of the
  // whole.
  int64_t Offset(int term, const Sizes& data) const {
    int64_t offset = 0;
    for (int i = 0; i < term; ++i) {
      offset += CeilDiv<int64_t>(StateShape(data, per_sample[i])->front(), 4) * 4;
    }
    return offset;
  }

  Shape ShapeFor(const Sizes& data) const { return Sizes{Offset(terms, data)}; }

  // `data` must hold a cell.
  MaskState Of(int term, const Array& whole, const Array& data) const {
    Shape shape = whole.sizes;
    Unify("state", shape, ShapeFor(data.sizes));
    const Array part{static_cast<uint32_t*>(whole.data) + Offset(term, data.sizes),
                     *StateShape(data.sizes, per_sample[term]), whole.type};
    return *StateOf(part, data, per_sample[term]);
  }
};

}  // namespace dropblock::ops
