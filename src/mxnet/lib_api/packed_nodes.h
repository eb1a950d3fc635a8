// Reads a node whose operator and attributes are packed into one text, such as
// "GPUDropblock;p=0.1;block_size=7".
//
// In each call, MXNet and lib_api copy every attribute of a node many times, and a stateless node
// has nowhere to keep what it has parsed. With a single attribute there is little to copy, and that
// attribute's text can be the key of a cache.
#pragma once

#include "ops/operator.h"

namespace dropblock::lib_api {

struct PackedNode {
  std::shared_ptr<const ops::Operator> forward, backward;
};

// Returns the node that `text` describes. The text is parsed only if nothing holds that node.
std::shared_ptr<const PackedNode> Unpack(const std::string& text);

// Returns the parts of `text` that lie between the separators.
std::vector<std::string> Split(const std::string& text, char separator);

}  // namespace dropblock::lib_api
