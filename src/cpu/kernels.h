// The table of the CPU's inner loops. Each instruction set has its own version of the table.
#pragma once

#include "cpu/apply.h"
#include "cpu/draw/rasterizer.h"
#include "cpu/draw/transposer.h"
#include "cpu/fused.h"

namespace dropblock::cpu {

struct Kernels {
  const char* name;
  void (*rasterize)(const Tile& tile);
  void (*transpose)(const Transposition& job);
  uint32_t (*count_kept)(const uint32_t* mask, uint32_t begin, uint32_t end);
  void (*apply)(const CellRange& range);
  void (*fused_forward)(const ForwardRange& range);
  void (*fused_backward)(const BackwardRange& range);
};

const Kernels* ScalarKernels();
// Returns null if the processor lacks AVX2, BMI2 or F16C.
const Kernels* Avx2Kernels();
const Kernels& ChosenKernels();

}  // namespace dropblock::cpu
