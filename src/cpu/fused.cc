#include "cpu/fused.h"

#include "cpu/kernels.h"
#include "cpu/order.h"
#include "cpu/threads.h"

namespace dropblock::cpu {
namespace {

constexpr int kSigns = kMostTerms;
// The mask of each term, and then at index kSigns the signs of a leaky ReLU's inputs.
using Masks = MaskInOrder[kSigns + 1];

// Runs `kernel` on all cells, in ranges over which no term's scale changes.
template <typename Params>
void RunInRanges(const Params& params, const Masks& masks,
                 void (*kernel)(const FusedRange<Params>&)) {
  const auto work = [&](uint32_t begin, uint32_t end) {
    FusedRange<Params> range{
        params, {masks[0].Bits(), masks[1].Bits()}, masks[kSigns].Bits(), {}, begin, end};
    for (const MaskInOrder& mask : masks) mask.Finish(begin, end);
    for (; range.begin < end; range.begin = range.end) {
      range.end = end;
      for (int term = 0; term < params.count; ++term) {
        const MaskState& state = params.terms[term].state;
        const uint32_t group = state.group_cells.Divide(range.begin);
        range.scales[term] = state.IsIdentity() ? 1 : state.Scales()[group];
        range.end = Min(range.end, (group + 1) * state.group_cells.value);
      }
      kernel(range);
    }
  };
  SplitCells(params.terms[0].state.cells, work, MaskInOrder::Granule(params.order));
}

}  // namespace

void FusedForward(const FusedForwardParams& params, void*) {
  Masks masks;
  bool in_place = false;
  for (int term = 0; term < params.count; ++term) {
    const auto& [in, state, source] = params.terms[term];
    masks[term] = MaskInOrder(state, source, params.order);
    in_place = in_place || in == params.out;
  }
  if (params.activation.kind == Activation::kLeaky) {
    masks[kSigns] = MaskInOrder(params.signs, StateSource::kNone, params.order);
  }
  if (!in_place) AdviseHugePages(params.out, params.terms[0].state.cells * SizeOf(params.dtype));
  RunInRanges(params, masks, ChosenKernels().fused_forward);
}

void FusedBackward(const FusedBackwardParams& params, void*) {
  Masks masks;
  for (int term = 0; term < params.count; ++term) {
    const auto& [out, state, accumulate] = params.terms[term];
    masks[term] =
        MaskInOrder(state, StateSource::kStored, params.order, params.activation.Gates(term));
    if (!accumulate && out != params.in && out != params.addend) {
      AdviseHugePages(out, state.cells * SizeOf(params.dtype));
    }
  }
  if (params.activation.kind == Activation::kLeaky) {
    masks[kSigns] = MaskInOrder(params.signs, StateSource::kStored, params.order, true);
  }
  RunInRanges(params, masks, ChosenKernels().fused_backward);
}

}  // namespace dropblock::cpu
