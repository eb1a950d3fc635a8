// The backward nodes of a node.
#pragma once

#include "mxnet/native/wheel_layouts.h"
#include "ops/operator.h"

namespace dropblock::native {

// As MXNet's FGradient: an entry for each input of `forward`, which is a node of `op`.
std::vector<wheel::NodeEntry> GradientsOf(const ops::Operator& op,
                                          const std::shared_ptr<wheel::Node>& forward,
                                          const std::vector<wheel::NodeEntry>& output_gradients);

}  // namespace dropblock::native
