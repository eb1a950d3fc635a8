// Decides whether the loaded MXNet is a build that wheel_layouts.h describes.
#pragma once

#include "mxnet/native/wheel_layouts.h"

namespace dropblock::wheel {

// MXNet's functions. For any other build it throws, saying what differs.
const Api& Mxnet();

// One of MXNet's settings that counts something.
int CountFromEnvironment(const char* name, int otherwise);

// A new node of the named operator.
std::shared_ptr<Node> CreateNode(
    const Api& api, const char* name,
    const std::vector<std::pair<std::string, std::string>>& attributes);

}  // namespace dropblock::wheel
