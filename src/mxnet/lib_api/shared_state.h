// Lets all the layers of a graph share one operator state, on the portable path.
//
// Under static_alloc without static_shape, MXNet gives each stateful node a new state at every
// call, and deletes the old one. Each deletion ends MXNet's current batch of nodes, after which
// MXNet waits for the GPU. So the package makes the layers that it fuses in a hybridized net
// stateless where it can. A single stateful node learns the call's Origin for them all, and keeps
// them parsed (see packed_nodes.h).
//
// The noise is the input that tells a layer the mode and gives it random bits. The stateful node
// copies the noise to each of its outputs, and each layer reads one of those copies. The layer then
// finds the Origin by the address of its noise. An address cannot stand for two calls at once,
// because MXNet reuses an array's memory only after all its readers have run.
#pragma once

#include "mxnet/lib_api/origin.h"

namespace dropblock::lib_api {

// Registers the stateful node's operator, `_shared_dropblock_state`. Its attribute `readers` has a
// line for each output, which holds the packed nodes that read that output, separated by "|".
void RegisterSharedState();

// Returns the Origin of the call that wrote this noise. Each reader must call this exactly once,
// since the last reader releases the Origin.
std::shared_ptr<const Origin> TakeOrigin(const void* noise);

}  // namespace dropblock::lib_api
