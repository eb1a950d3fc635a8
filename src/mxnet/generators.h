// Uses MXNet's random generators as a source of a mask's key.
#pragma once

#include <random>

#include "core/mask/params.h"

namespace dropblock {

// Makes the mask's key depend on one of MXNet's parallel generators. `states` is that generator's
// array of states, and only the first state is used.
inline void AddGenerator(void* states, bool on_gpu, MaskParams* params) {
  if (!on_gpu) {
    auto& generator = *static_cast<std::mt19937*>(states);
    params->seed += generator();
    params->seed += uint64_t{generator()} << 32;
    return;
  }
  // On a GPU the state is a curandStatePhilox4_32_10_t, which begins with a 16-byte counter, a
  // 16-byte output and the key. The offset is written out, because not every toolkit has that
  // type's header. Only the address is passed on: a kernel can read the state without making the
  // host wait.
  GpuGenerators& generators = params->generators;
  generators.key_offset = 32;
  if (generators.count < kMaxGenerators) generators.counters[generators.count++] = states;
}

}  // namespace dropblock
