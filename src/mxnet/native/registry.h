// Gives an operator what MXNet's library API withholds from it.
#pragma once

#include "ops/schema.h"

namespace dropblock::native {

// Makes an operator that lib_api has just registered behave like a built-in one: it sees the
// training flag and the write request, hides outputs, and keeps for backward only what that reads.
void CompleteRegistration(const ops::Schema& schema);

}  // namespace dropblock::native
