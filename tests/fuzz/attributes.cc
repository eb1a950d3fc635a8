// For libFuzzer: parses attributes, and runs what is accepted on arrays of exactly the inferred
// size.
#include <algorithm>
#include <sstream>

#include "ops/inference.h"
#include "ops/operator.h"
#include "ops/operators.h"

using namespace dropblock;
using namespace dropblock::ops;

namespace {

void Run(const Operator& op, const Sizes& data, int type, uint64_t state_word) {
  std::vector<Shape> in(op.inputs.size()), out(op.outputs.size());
  std::vector<int> in_types(in.size(), kUnknownType), out_types(out.size(), kUnknownType);
  in[0] = data;
  in_types[0] = type;
  if (!op.InferShapes(in, out) || !op.InferTypes(in_types, out_types)) return;

  std::vector<std::vector<char>> memory;
  const auto allocate = [&](size_t bytes) -> void* {
    return memory.emplace_back(bytes, 0x3E).data();  // as a rate, about 0.19
  };
  const auto arrays = [&](const std::vector<Shape>& shapes, const std::vector<int>& types) {
    std::vector<Array> made;
    for (size_t i = 0; i < shapes.size(); ++i) {
      const Sizes sizes = shapes[i].value_or(Sizes{8});
      const size_t size = types[i] == kUint8 ? 1 : types[i] == kInt32 ? 4 : SizeOf(DType(types[i]));
      made.push_back({allocate(CountCells(sizes) * size), sizes, types[i]});
    }
    return made;
  };
  Call call{};
  call.training = true;
  call.scratch = allocate;
  call.add_randomness = [](MaskParams*) {};
  call.inputs = arrays(in, in_types);
  for (size_t i = 0; i < in.size(); ++i) {
    if (op.inputs[i]->role != Role::kState) continue;
    // Small numbers, so that some states have a possible order of cells.
    const Array& state = call.inputs[i];
    std::fill_n(static_cast<uint64_t*>(state.data), CountCells(state.sizes) / 2, state_word);
  }
  call.outputs = arrays(out, out_types);
  call.requests.assign(out.size(), Request::kWrite);
  op.Run(call);
}

}  // namespace

// Eight bytes choose the operator, the type, the states and the shape. Lines of `name=value`
// follow.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  if (size < 8) return 0;
  SetWarningHandler([](const char*) {});
  Sizes data;
  for (int axis = 0; axis <= bytes[2] % 5; ++axis) data.push_back(bytes[3 + axis] % 11);
  Attributes attributes;
  std::istringstream text(std::string(bytes + 8, bytes + size));
  for (std::string name, value; std::getline(text, name, '=') && std::getline(text, value);) {
    attributes.emplace_back(name, value);
  }
  try {
    Run(*Parse(kSchemas[bytes[0] % kSchemas.size()](), attributes), data, bytes[1] % 3,
        bytes[1] / 3);
  } catch (const std::invalid_argument&) {
    // A refusal. Any other exception is a finding.
  }
  return 0;
}
