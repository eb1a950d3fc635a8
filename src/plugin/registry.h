// Gives an operator what MXNet's library API withholds from it.
#pragma once

#include "plugin/operator.h"

namespace dropblock::plugin {

// Makes an operator that lib_api has just registered, and its backward twin, behave like built-in
// ones: they see the training flag and the write request, hide outputs, and keep for backward
// only what it reads.
void CompleteRegistration(const Definition& definition);

}  // namespace dropblock::plugin
