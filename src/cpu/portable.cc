#include "cpu/kernels.h"

namespace dropblock::cpu {
namespace {

void DrawEach(const Counters& counters, uint32_t count, uint32_t index, uint64_t key,
              Draws* draws) {
  for (size_t i = 0; i < count; ++i) {
    const Words words =
        Philox({counters.chunk[i], index, counters.stream_low[i], counters.stream_high[i]}, key);
    draws->x[i] = words.x;
    draws->y[i] = words.y;
    draws->z[i] = words.z;
    draws->w[i] = words.w;
  }
}

void Paint(const Tile& tile) { Painter(tile, DrawEach).Paint(); }

void Transpose(const Transposition& job) { Transposer(job).Run(); }

void Apply(const Stretch& stretch) {
  WithType(stretch.pass.dtype,
           [&](auto type) { ApplyCells<decltype(type)>(stretch, stretch.begin, stretch.end); });
}

}  // namespace

const Kernels* PortableKernels() {
  static const Kernels kernels{"portable", Paint, Transpose, CountKept, Apply};
  return &kernels;
}

}  // namespace dropblock::cpu
