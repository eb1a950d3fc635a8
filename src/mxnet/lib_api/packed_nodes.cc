#include "mxnet/lib_api/packed_nodes.h"

#include <algorithm>
#include <mutex>
#include <sstream>
#include <unordered_map>

#include "ops/operators.h"

namespace dropblock::lib_api {
namespace {

using namespace ops;

// These are never destroyed, because MXNet's threads may use them while the process ends. The cache
// must not keep a node alive, since the node would keep its records alive.
auto& mutex = *new std::mutex;
auto& cache = *new std::unordered_map<std::string, std::weak_ptr<const PackedNode>>;

PackedNode ParseText(const std::string& text) {
  const auto parts = Split(text, ';');
  const auto schema = std::find_if(kSchemas.begin(), kSchemas.end(), [&](auto each) {
    return each().can_be_layer && each().name == parts.at(0);
  });
  if (schema == kSchemas.end()) Refuse("a packed node must begin with an operator, got " + text);
  Attributes attributes;
  for (auto part = parts.begin() + 1; part != parts.end(); ++part) {
    const size_t equals = part->find('=');
    attributes.emplace_back(part->substr(0, equals), part->substr(equals + 1));
  }
  const auto forward = Parse((*schema)(), attributes);
  return {forward, BackwardOf(*forward)};
}

}  // namespace

std::shared_ptr<const PackedNode> Unpack(const std::string& text) {
  const std::lock_guard<std::mutex> lock(mutex);
  if (const auto found = cache.find(text); found != cache.end()) {
    if (auto node = found->second.lock()) return node;
  }
  const auto forget = [text](const PackedNode* unused) {
    delete unused;
    const std::lock_guard<std::mutex> lock(mutex);
    // Another thread may have parsed the same text anew in the meantime.
    if (cache[text].expired()) cache.erase(text);
  };
  const std::shared_ptr<const PackedNode> node(new PackedNode(ParseText(text)), forget);
  cache[text] = node;
  return node;
}

std::vector<std::string> Split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

}  // namespace dropblock::lib_api
