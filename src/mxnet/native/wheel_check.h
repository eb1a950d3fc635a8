// Decides whether the loaded MXNet is a build that wheel_layouts.h describes.
#pragma once

#include "mxnet/native/wheel_layouts.h"

namespace dropblock::wheel {

// Returns MXNet's functions. If the loaded MXNet is not such a build, this throws an error that
// says what differs.
const Api& Mxnet();

// Returns the count in one of MXNet's environment variables, raised to at least 1. Returns
// `otherwise` if the variable is unset or empty.
int CountFromEnvironment(const char* name, int otherwise);

// Returns a new graph node of the named operator.
std::shared_ptr<Node> CreateNode(
    const Api& api, const char* name,
    const std::vector<std::pair<std::string, std::string>>& attributes);

}  // namespace dropblock::wheel
