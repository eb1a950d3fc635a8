// The one list of the operators that the library registers.
#pragma once

#include <array>

#include "ops/schema.h"

namespace dropblock::ops {

const Schema& DropblockSchema();
const Schema& SecondNameSchema();
const Schema& GenMaskSchema();
const Schema& DoMaskSchema();
const Schema& BackwardSchema();

inline constexpr std::array kSchemas{DropblockSchema, SecondNameSchema, GenMaskSchema, DoMaskSchema,
                                     BackwardSchema};

}  // namespace dropblock::ops
