// Registers the operators through lib_api alone, which is MXNet's public API for operator
// libraries. This is the portable path, for builds of MXNet whose internals are not known.
#pragma once

namespace dropblock::lib_api {

// Registers each operator as `_portable_<name>`, for graphs, and as `_eager_<name>`, for calls on
// arrays. The form for graphs takes one more input, `noise`: the output of a Dropout over ones,
// which tells the mode and supplies random bits for the key. The eager form gets the mode from an
// attribute. Neither form can hide an output or add to a gradient, so operators.py and eager.py in
// mxnet_dropblock/_portable wrap them.
//
// An operator that can be a layer is also registered as `_stateless_<name>`. That is like the form
// for graphs, but its nodes keep no state. See shared_state.h.
void RegisterPortableOperators();

// Registers a placeholder under each operator's own name, which CompleteRegistration then turns
// into the working operator. On the portable path the placeholders remain. A graph that holds them
// still loads, but running it raises an error that shows how to convert the graph.
void RegisterPlaceholders();

}  // namespace dropblock::lib_api
