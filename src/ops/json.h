// Writes JSON lists, which is the form in which the Python package reads data from the library.
#pragma once

#include <string>

namespace dropblock::ops {

// Returns the items as a JSON list. `format(item)` must return one item's JSON.
template <typename Items, typename Format>
std::string JsonList(const Items& items, Format format) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ",") + format(item);
  return "[" + text + "]";
}

inline std::string JsonRow(std::initializer_list<std::string> fields) {
  return JsonList(fields, [](const std::string& field) { return field; });
}

}  // namespace dropblock::ops
