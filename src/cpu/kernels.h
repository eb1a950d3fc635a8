// The inner loops, once per instruction set.
#pragma once

#include "cpu/cells.h"
#include "cpu/painter.h"
#include "cpu/transposer.h"

namespace dropblock::cpu {

struct Kernels {
  const char* name;
  void (*paint)(const Tile& tile);
  void (*transpose)(const Transposition& job);
  uint32_t (*count_kept)(const uint32_t* mask, uint32_t begin, uint32_t end);
  void (*apply)(const Stretch& stretch);
};

const Kernels* PortableKernels();
const Kernels* Avx2Kernels();  // null where the processor lacks AVX2 or F16C

}  // namespace dropblock::cpu
