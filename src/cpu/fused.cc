#include "cpu/fused.h"

#include "cpu/kernels.h"
#include "cpu/order.h"
#include "cpu/threads.h"

namespace dropblock::cpu {
namespace {

// Runs `kernel` on all cells, in ranges over which no term's scale changes.
template <typename Params>
void RunInRanges(const FusedRange<Params>& whole, void (*kernel)(const FusedRange<Params>&)) {
  SplitCells(whole.params.terms[0].state.cells, [&](uint32_t begin, uint32_t end) {
    FusedRange<Params> range = whole;
    for (range.begin = begin; range.begin < end; range.begin = range.end) {
      range.end = end;
      for (int term = 0; term < whole.params.count; ++term) {
        const MaskState& state = whole.params.terms[term].state;
        const uint32_t group = state.group_cells.Divide(range.begin);
        range.scales[term] = state.IsIdentity() ? 1 : state.Scales()[group];
        range.end = Min(range.end, (group + 1) * state.group_cells.value);
      }
      kernel(range);
    }
  });
}

}  // namespace

void FusedForward(const FusedForwardParams& params, void*) {
  ForwardRange whole{params, {}, {}, 0, 0};
  bool in_place = false;
  for (int term = 0; term < params.count; ++term) {
    const auto& [in, state, source] = params.terms[term];
    SettleState(state, source, params.order);
    if (!state.IsIdentity()) whole.masks[term] = reinterpret_cast<const uint8_t*>(state.mask);
    in_place = in_place || in == params.out;
  }
  if (!in_place) AdviseHugePages(params.out, params.terms[0].state.cells * SizeOf(params.dtype));
  RunInRanges(whole, ChosenKernels().fused_forward);
}

void FusedBackward(const FusedBackwardParams& params, void*) {
  BackwardRange whole{params, {}, {}, 0, 0};
  MaskInOrder masks[kMostTerms];
  for (int term = 0; term < params.count; ++term) {
    const auto& [out, state, accumulate] = params.terms[term];
    if (params.relu || !state.IsIdentity()) masks[term] = MaskInOrder(state, params.order);
    whole.masks[term] = masks[term].Bits();
    if (!accumulate && out != params.in && out != params.addend) {
      AdviseHugePages(out, state.cells * SizeOf(params.dtype));
    }
  }
  RunInRanges(whole, ChosenKernels().fused_backward);
}

}  // namespace dropblock::cpu
