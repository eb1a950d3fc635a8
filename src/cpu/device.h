// DropBlock on the CPU.
#pragma once

#include <string_view>

#include "core/device.h"

namespace dropblock::cpu {

extern const Device kDevice;

// For a process that was forked before this library was loaded.
void UseOneThread();

// The instruction set in use: "avx2" or "scalar".
const char* Strategy();

// For tests. "auto" restores the default. False if this processor has no such strategy.
bool ForceStrategy(std::string_view name);

}  // namespace dropblock::cpu
