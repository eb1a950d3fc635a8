// The inner loops in plain C++, for any processor.
#include "cpu/kernels.h"

namespace dropblock::cpu {
namespace {

void PhiloxEach(const PhiloxCounters& counters, uint32_t count, uint32_t index, uint64_t key,
                PhiloxOutputs* outputs) {
  for (size_t i = 0; i < count; ++i) {
    const PhiloxWords words =
        Philox({counters.chunk[i], index, counters.stream_low[i], counters.stream_high[i]}, key);
    outputs->x[i] = words.x;
    outputs->y[i] = words.y;
    outputs->z[i] = words.z;
    outputs->w[i] = words.w;
  }
}

void Rasterize(const Tile& tile) { Rasterizer(tile, PhiloxEach).Rasterize(); }

void Transpose(const Transposition& job) { Transposer(job).Run(); }

void ApplyRange(const CellRange& range) {
  WithType(range.params.dtype,
           [&](auto type) { ApplyCells<decltype(type)>(range, range.begin, range.end); });
}

void FusedForwardRange(const ForwardRange& range) {
  WithType(range.params.dtype,
           [&](auto type) { FusedForwardCells<decltype(type)>(range, range.begin, range.end); });
}

void FusedBackwardRange(const BackwardRange& range) {
  WithType(range.params.dtype,
           [&](auto type) { FusedBackwardCells<decltype(type)>(range, range.begin, range.end); });
}

}  // namespace

const Kernels* ScalarKernels() {
  static const Kernels kernels{"scalar",   Rasterize,         Transpose,         CountKept,
                               ApplyRange, FusedForwardRange, FusedBackwardRange};
  return &kernels;
}

}  // namespace dropblock::cpu
