// Names for the types that lib_api passes to an operator's callbacks.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

namespace dropblock::lib_api {

using Dictionary = std::unordered_map<std::string, std::string>;  // a node's attributes
using Dimensions = std::vector<std::vector<unsigned>>;  // the shape of each of several arrays

}  // namespace dropblock::lib_api
