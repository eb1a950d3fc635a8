// Reading attribute values, which arrive as the text that Python or a symbol file gave them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace dropblock::plugin {

using Attributes = std::vector<std::pair<std::string, std::string>>;

// Throws the error that MXNet shows to the user, after the operator's name.
[[noreturn]] void Refuse(const std::string& reason);

std::string FormatTuple(const std::vector<int64_t>& values);

// Each reader returns nothing for an attribute that is absent or None, and refuses a bad one.
class AttributeReader {
 public:
  explicit AttributeReader(const Attributes& attributes) : attributes_(attributes) {}

  std::optional<double> Fraction(const char* name);
  std::optional<uint64_t> Unsigned(const char* name);
  std::optional<bool> Flag(const char* name);
  // The index of the value among `choices`.
  std::optional<int> Choice(const char* name, std::initializer_list<const char*> choices);
  // An integer or a sequence of them that `valid` accepts; `expected` describes those.
  std::optional<std::vector<int64_t>> Integers(const char* name, const char* expected,
                                               bool (*valid)(const std::vector<int64_t>&));

  // Whether it is given, as None.
  bool IsNone(const char* name) const;

  // Refuses any attribute that no reader asked for, except the hidden `__*__`.
  void RefuseTheRest() const;

 private:
  template <typename Parse>
  auto Read(const char* name, const char* expected, Parse parse);

  const Attributes& attributes_;
  std::vector<const char*> known_;
};

}  // namespace dropblock::plugin
