// Builds the graph nodes that compute a forward node's gradients.
#pragma once

#include "mxnet/native/wheel_layouts.h"
#include "ops/operator.h"

namespace dropblock::native {

// Implements MXNet's FGradient. Returns the gradient of each input of `forward`, which is a node of
// `op`.
std::vector<wheel::NodeEntry> GradientsOf(const ops::Operator& op,
                                          const std::shared_ptr<wheel::Node>& forward,
                                          const std::vector<wheel::NodeEntry>& output_gradients);

}  // namespace dropblock::native
