// The operators that the library registers.
#pragma once

#include "plugin/operator.h"

namespace dropblock::plugin {

const Definition& DropblockDefinition();
const Definition& SecondNameDefinition();
const Definition& BackwardDefinition();
const Definition& GenMaskDefinition();
const Definition& DoMaskDefinition();

inline auto AllDefinitions() {
  return std::vector{&DropblockDefinition(), &SecondNameDefinition(), &GenMaskDefinition(),
                     &DoMaskDefinition(), &BackwardDefinition()};
}

}  // namespace dropblock::plugin
