// DropBlock on the CPU.
#pragma once

#include <string_view>

#include "core/device.h"

namespace dropblock::cpu {

extern const Device kDevice;

// Makes all later calls run on one thread, as they must in a forked process (see cpu/threads.h).
// The library notices a later fork by itself, so call this only if the process was forked before
// the library was loaded.
void UseOneThread();

// Returns the name of the instruction set in use: "avx2" or "scalar".
const char* Strategy();

// Lets a test choose the instruction set by its name, where "auto" restores the default. Returns
// false if the name is unknown, or if this processor lacks that instruction set.
bool ForceStrategy(std::string_view name);

}  // namespace dropblock::cpu
