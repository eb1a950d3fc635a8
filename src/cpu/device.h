// DropBlock on the CPU.
#pragma once

#include <string_view>

#include "core/problem.h"

namespace dropblock::cpu {

// Its generators are std::mt19937.
extern const Device kDevice;

// The instruction set in use: "avx2" or "portable".
const char* Strategy();

// For tests. "auto" restores the default. False if this processor has no such strategy.
bool ForceStrategy(std::string_view name);

}  // namespace dropblock::cpu
