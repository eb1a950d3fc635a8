// The activation functions that a fused pass can include. They round as MXNet's own operators do. A
// term is one of the inputs that a fused pass masks and adds up (see FusedForwardParams).
#pragma once

#include "core/apply/cell.h"

namespace dropblock {

struct Activation {
  enum Kind { kNone, kRelu, kLeaky, kClip } kind;
  bool is_first;    // true if applied to the first term's input, false if to the sum of the terms
  bool zeroes_nan;  // whether the ReLU turns NaN into 0, as some of MXNet's do
  float slope;      // a leaky ReLU's slope for negative inputs
  float low, high;  // a clip's bounds

  DROPBLOCK_INLINE bool IsLast() const { return kind != kNone && !is_first; }
  DROPBLOCK_INLINE bool LeaksFirst() const { return kind == kLeaky && is_first; }
  DROPBLOCK_INLINE bool LeaksLast() const { return kind == kLeaky && !is_first; }

  // Whether the activation makes this term's gradient zero at some cells.
  DROPBLOCK_INLINE bool Gates(int term) const {
    return (kind == kRelu || kind == kClip) && (term == 0 || !is_first);
  }

  // Returns the slope rounded to the data's type, because MXNet rounds it so.
  template <typename T>
  DROPBLOCK_INLINE Wide<T> SlopeFor() const {
    return Wide<T>(T(slope));
  }
};

// Replaces `value` with activation(value). Returns whether the activation passes this value through
// unchanged, so that its derivative there is 1.
template <typename T>
DROPBLOCK_INLINE bool Activate(Wide<T>& value, const Activation& activation) {
  // A ReLU needs no rounding: its result is exact, and rounding never changes a sign.
  if (activation.kind == Activation::kRelu) {
    const bool passes = activation.zeroes_nan ? value > 0 : !(value <= 0);
    ZeroUnless(passes, value);
    return passes;
  }
  if (!activation.is_first) RoundingTo<T>::Round(value);
  bool passes;
  if (activation.kind == Activation::kLeaky) {
    passes = value > 0;
    // MXNet multiplies in float32, whatever the type.
    value = passes ? value : float(value) * float(activation.SlopeFor<T>());
  } else {
    const bool is_above = value > activation.high, is_below = value < activation.low;
    passes = !is_above && !is_below;
    value = is_above ? activation.high : is_below ? activation.low : value;
  }
  if (activation.is_first) RoundingTo<T>::Round(value);
  return passes;
}

// Turns the gradient of a leaky ReLU's output into the gradient of its input. `positive` says where
// that input was above zero.
template <typename Rounding, typename Value, typename Scale, typename Positive>
DROPBLOCK_INLINE void Leak(Value& gradient, Scale slope, const Positive& positive, bool is_first) {
  if (is_first) Rounding::Round(gradient);
  const Value leaked = gradient * slope;
  ReplaceUnless(positive, gradient, leaked);
  if (!is_first) Rounding::Round(gradient);
}

}  // namespace dropblock
