// The full registration, which gives an operator what MXNet's library API withholds from it.
#pragma once

#include "ops/schema.h"

namespace dropblock::native {

// Makes an operator that lib_api has just registered behave like a built-in operator. It then sees
// the training flag and the write request, can hide outputs, and keeps only the arrays that its
// backward pass reads.
void CompleteRegistration(const ops::Schema& schema);

}  // namespace dropblock::native
