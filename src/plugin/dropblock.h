// The GPUDropblock operator.
#pragma once

#include "plugin/operator.h"

namespace dropblock::plugin {

const Definition& DropblockDefinition();

}  // namespace dropblock::plugin
