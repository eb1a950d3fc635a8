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
const Schema& FusedSchema();
const Schema& FusedBackwardSchema();

inline constexpr std::array kSchemas{DropblockSchema,    SecondNameSchema, GenMaskSchema,
                                     DoMaskSchema,       BackwardSchema,   FusedSchema,
                                     FusedBackwardSchema};

}  // namespace dropblock::ops
