// The operators through MXNet's library API alone, for builds whose insides are not known.
#pragma once

namespace dropblock::lib_api {

// Registers each operator as `_portable_<name>`. That takes one more input, `noise`: the output of
// a Dropout over ones, which tells the mode and gives the key. It hides no output, and it can only
// overwrite a gradient. mxnet_dropblock/_portable/operators.py wraps it accordingly.
void RegisterPortableOperators();

// Registers the operators under their own names, for CompleteRegistration to make real. Where that
// cannot be done, a graph that holds them still loads, and is refused with the call that converts
// it.
void RegisterPlaceholders();

// lib_api calls every CPU context cpu(0). `current` gives the calling thread's own number.
void SetCurrentCpuGetter(int (*current)());

}  // namespace dropblock::lib_api
