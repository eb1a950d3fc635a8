// The operators through MXNet's library API alone, for builds whose insides are not known.
#pragma once

namespace dropblock::plugin {

// Registers each operator as `_portable_<name>`. That takes one more input, `noise`: the output of
// a Dropout over ones, which tells the mode and gives the key. It hides no output, and it can only
// overwrite a gradient. mxnet_dropblock/_ops/portable.py wraps it accordingly.
void RegisterPortableOperators();

// Registers the operators' own names. As they are, a graph that holds them loads, and is refused
// with the call that converts it. CompleteRegistration makes them the real ones.
void RegisterPlaceholders();

// lib_api calls every CPU context cpu(0). `current` gives the calling thread's own number.
void SetCurrentCpuGetter(int (*current)());

}  // namespace dropblock::plugin
