// Filling a MaskState on the CPU.
#pragma once

#include "core/mask/params.h"

namespace dropblock::cpu {

// These implement `draw` and `load` of Device (core/device.h).
void Draw(const MaskParams& params, const MaskState& state, void*);
void Load(const UserMask& mask, const MaskState& state, void*);

}  // namespace dropblock::cpu
