// DropBlock on the CPU.
#pragma once

#include <string_view>

#include "core/problem.h"

namespace dropblock::cpu {

// Its generators are std::mt19937.
extern const Device kDevice;

// The rate of a draw whose arrays are on the host.
double RateOf(const Draw& draw);

// For a forked process: libgomp's threads do not survive a fork, and it would wait for them
// forever.
void UseOneThread();

// The instruction set in use: "avx2" or "portable".
const char* Strategy();

// For tests. "auto" restores the default. False if this processor has no such strategy.
bool ForceStrategy(std::string_view name);

}  // namespace dropblock::cpu
