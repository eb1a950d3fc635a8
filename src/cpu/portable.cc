#include "cpu/kernels.h"

namespace dropblock::cpu {
namespace {

void DrawEach(const Counters& counters, uint32_t begin, uint32_t end, uint32_t index, uint64_t key,
              Draws* draws) {
  for (size_t i = begin; i < end; ++i) {
    const Words words =
        Philox({counters.chunk[i], index, counters.stream_low[i], counters.stream_high[i]}, key);
    draws->x[i] = words.x;
    draws->y[i] = words.y;
    draws->z[i] = words.z;
    draws->w[i] = words.w;
  }
}

void Paint(const Tile& tile) { Painter(tile, DrawEach).Paint(); }

void Apply(const Stretch& stretch) {
  WithType(stretch.pass.dtype,
           [&](auto type) { ApplyCells<decltype(type)>(stretch, stretch.begin, stretch.end); });
}

}  // namespace

const Kernels* PortableKernels() {
  static const Kernels kernels{"portable", Paint, CountKept, Apply};
  return &kernels;
}

}  // namespace dropblock::cpu
