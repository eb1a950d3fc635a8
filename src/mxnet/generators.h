// MXNet's random generators, as a source of a mask's key.
#pragma once

#include <random>

#include "core/mask/params.h"

namespace dropblock {

// `states` is the array of states in one of MXNet's parallel generators. Only the first is used.
inline void AddGenerator(void* states, bool on_gpu, MaskParams* params) {
  if (!on_gpu) {
    auto& generator = *static_cast<std::mt19937*>(states);
    params->seed += generator();
    params->seed += uint64_t{generator()} << 32;
    return;
  }
  // A curandStatePhilox4_32_10_t, whose header not every toolkit has, begins with a 16-byte
  // counter, a 16-byte output and the key. Only a kernel can read it without making the host wait.
  GpuGenerators& generators = params->generators;
  generators.key_offset = 32;
  if (generators.count < kMaxGenerators) generators.counters[generators.count++] = states;
}

}  // namespace dropblock
