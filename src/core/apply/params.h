// The parameters of the passes that apply a MaskState to a tensor, forward or backward.
#pragma once

#include "core/apply/activation.h"
#include "core/dtype.h"
#include "core/mask/state.h"

namespace dropblock {

// Where a pass gets its MaskState from.
enum class StateSource {
  // The device's previous step filled the state. A GPU may still be running that step as the pass
  // starts.
  kJustFilled,
  // An earlier call filled the state.
  kStored,
  // Nothing filled the state. The pass marks it as the identity, which drops nothing, and applies
  // it.
  kNone,
};

// The order in which the tensors of a pass lie in memory. On the CPU, oneDNN keeps the values of
// `channel_block` channels side by side for each cell of a plane. A `channel_block` of 1 means the
// plain row-major order of the shape.
struct CellOrder {
  uint32_t channel_block = 1;
  uint32_t plane_cells = 1;
};

// The parameters of a plain pass, which computes out = (kept ? in * scale : 0).
struct ApplyParams {
  DType dtype;
  CellOrder order;
  const void* in;
  void* out;        // may be `in`
  bool accumulate;  // whether to add to `out`
  StateSource source;
};

constexpr int kMostTerms = 2;

// The parameters of a fused forward pass. A term is an input with its own MaskState, and the pass
// computes out = the sum over the terms of (kept ? in * scale : 0). `activation` applies either to
// the first term's input or to the sum. A pass with a single term always has an activation.
//
// The backward pass reads only bits, and neither the inputs nor the output. To make that possible,
// the forward pass clears a term's mask wherever the activation stops that term's gradient.
// Backward then reads the term's mask even if the state is marked as the identity.
struct FusedForwardParams {
  DType dtype;
  CellOrder order;
  Activation activation;
  // Only a leaky ReLU uses `signs`. It is an identity state whose mask is 1 where the ReLU's input
  // is positive.
  MaskState signs;
  bool keeps_states;  // whether a backward pass may follow
  int count;
  struct Term {
    const void* in;
    MaskState state;
    StateSource source;
  } terms[kMostTerms];
  void* out;  // may be a term's `in`
};

// The parameters of a fused backward pass. For each term, it computes the gradient of that term's
// input as out = (kept ? (in + addend) * scale : 0), multiplied by the slope of any leaky ReLU at
// that cell.
struct FusedBackwardParams {
  DType dtype;
  CellOrder order;
  Activation activation;
  MaskState signs;
  const void *in, *addend;  // `addend` may be null
  int count;
  struct Term {
    void* out;  // may be `in` or `addend`
    MaskState state;
    bool accumulate;
  } terms[kMostTerms];
};

}  // namespace dropblock
