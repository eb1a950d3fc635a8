#include "ops/attributes.h"

#include <locale.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string_view>

namespace dropblock::ops {
namespace {

using Text = std::string_view;

Text Trim(Text text) {
  const size_t first = text.find_first_not_of(" \t\n");
  if (first == Text::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\n") - first + 1);
}

// Quotes a value for a message. It shortens long text and replaces all but printable ASCII, because
// a symbol file may hold any bytes, and Python must be able to decode the message.
std::string Quote(Text text) {
  constexpr size_t kLongest = 80;
  std::string quoted = "'";
  for (char letter : text.substr(0, kLongest))
    quoted += letter >= ' ' && letter <= '~' ? letter : '?';
  return quoted + (text.size() > kLongest ? "...'" : "'");
}

template <typename Names>
std::string Join(const Names& names) {
  std::string joined;
  for (const auto& name : names) joined += (joined.empty() ? "" : ", ") + std::string(name);
  return joined;
}

std::atomic<void (*)(const char*)> warning_handler{
    [](const char* message) { fprintf(stderr, "Warning: %s\n", message); }};

// Whether a name has the form `__*__`. MXNet's own attributes have such names, and so do the
// attributes with which this package marks a node.
bool IsHidden(Text name) {
  return name.size() > 4 && name.substr(0, 2) == "__" && name.substr(name.size() - 2) == "__";
}

template <typename T>
std::optional<T> ParseInteger(Text text) {
  if (!text.empty() && text.back() == 'L') text.remove_suffix(1);  // Python 2 prints a long as 3L
  T value;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end) return {};
  return value;
}

// Parses text such as `3`, `(3,)`, `[3, 3]`, or NumPy's `[3 3]`.
template <typename T>
std::optional<std::vector<T>> ParseSequence(Text text, std::optional<T> (*parse)(Text)) {
  const bool enclosed = text.size() >= 2 && ((text.front() == '(' && text.back() == ')') ||
                                             (text.front() == '[' && text.back() == ']'));
  if (enclosed) text = Trim(text.substr(1, text.size() - 2));
  std::vector<T> values;
  while (!text.empty()) {
    const Text item = text.substr(0, text.find_first_of(", "));
    const auto value = parse(item);
    if (!value) return {};
    values.push_back(*value);
    text = Trim(text.substr(item.size()));
    if (!text.empty() && text.front() == ',') text = Trim(text.substr(1));
  }
  if (!enclosed && values.size() != 1) return {};
  return values;
}

std::optional<double> ParseNumber(Text text) {
  // This parses in the C locale, because the process's locale may expect a decimal comma.
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string copy(text);
  char* end;
  const double value = strtod_l(copy.c_str(), &end, plain);
  if (copy.empty() || end != copy.c_str() + copy.size()) return {};
  return value;
}

std::optional<double> ParseFraction(Text text) {
  const auto value = ParseNumber(text);
  return value && *value >= 0 && *value <= 1 ? value : std::nullopt;
}

std::optional<bool> ParseFlag(Text text) {
  if (text == "True" || text == "true" || text == "1") return true;
  if (text == "False" || text == "false" || text == "0") return false;
  return {};
}

}  // namespace

void Refuse(const std::string& reason) { throw std::invalid_argument(reason); }

std::string FormatTuple(const std::vector<int64_t>& values) {
  std::vector<std::string> items;
  for (int64_t value : values) items.push_back(std::to_string(value));
  return "(" + Join(items) + (values.size() == 1 ? ",)" : ")");
}

void SetWarningHandler(void (*handler)(const char*)) { warning_handler = handler; }

void WarnOnce(const char* topic, const std::string& message) {
  static std::mutex mutex;
  static auto& warned = *new std::set<std::string>;
  if (const std::lock_guard<std::mutex> lock(mutex); !warned.insert(topic).second) return;
  warning_handler.load()(message.c_str());
}

template <typename Parse>
auto AttributeReader::Read(const Argument& argument, const char* expected, Parse parse) const {
  decltype(parse(Text())) value;
  for (const auto& [key, text] : attributes_) {
    if (key != Text(argument.name)) continue;
    if (Trim(text) != "None") {
      value = parse(Trim(text));
      if (!value) Refuse(key + " must be " + expected + ", got " + Quote(text));
    } else if (argument.if_none) {
      const std::string meaning = argument.default_text;
      WarnOnce(argument.name, key + "=None means " +
                                  (argument.choices.empty() ? meaning : Quote(meaning)) + "; " +
                                  argument.if_none);
    }
  }
  return value || !argument.default_text ? value : parse(argument.default_text);
}

bool AttributeReader::IsGiven(const Argument& argument) const {
  return std::any_of(attributes_.begin(), attributes_.end(), [&](const auto& attribute) {
    return attribute.first == Text(argument.name) && Trim(attribute.second) != "None";
  });
}

std::string AttributeReader::TextOf(const Argument& argument) const {
  return std::string(*Read(argument, "", [](Text each) { return std::optional(each); }));
}

std::string AttributeReader::Describe(const Argument& argument) const {
  return argument.name + ("=" + TextOf(argument));
}

void AttributeReader::RefuseTogether(const Argument& one, const Argument& other) const {
  if (!IsGiven(one) || !IsGiven(other)) return;
  Refuse(std::string("give ") + one.name + " or " + other.name + ", not both; got " +
         Describe(one) + " and " + Describe(other));
}

std::optional<double> AttributeReader::Number(const Argument& argument) const {
  return Read(argument, "a number", ParseNumber);
}

std::optional<double> AttributeReader::Fraction(const Argument& argument) const {
  return Read(argument, "a number from 0 to 1", ParseFraction);
}

std::optional<std::vector<double>> AttributeReader::Shares(const Argument& argument,
                                                           size_t most) const {
  return Read(argument, "a number above 0 and at most 1, or one per spatial axis", [&](Text text) {
    const auto shares = ParseSequence(text, ParseFraction);
    const bool valid = shares && !shares->empty() && shares->size() <= most &&
                       *std::min_element(shares->begin(), shares->end()) > 0;
    return valid ? shares : std::nullopt;
  });
}

std::optional<uint64_t> AttributeReader::Unsigned(const Argument& argument, const char* expected,
                                                  uint64_t most) const {
  return Read(argument, expected, [&](Text text) {
    const auto value = ParseInteger<uint64_t>(text);
    return value && *value <= most ? value : std::nullopt;
  });
}

bool AttributeReader::Flag(const Argument& argument) const {
  return Read(argument, "True or False", ParseFlag).value_or(false);
}

std::optional<int> AttributeReader::Choice(const Argument& argument) const {
  const auto& choices = argument.choices;
  return Read(argument, "", [&](Text text) -> std::optional<int> {
    const auto found = std::find(choices.begin(), choices.end(), text);
    if (found == choices.end()) {
      Refuse(argument.name + (" must be one of " + Join(choices)) + ", got " + Quote(text));
    }
    return found - choices.begin();
  });
}

std::optional<std::vector<int64_t>> AttributeReader::Integers(
    const Argument& argument, const char* expected,
    bool (*valid)(const std::vector<int64_t>&)) const {
  return Read(argument, expected, [&](Text text) {
    const auto values = ParseSequence(text, ParseInteger<int64_t>);
    return values && valid(*values) ? values : std::nullopt;
  });
}

Attributes AttributeReader::Under(const std::string& prefix) const {
  Attributes found;
  for (const auto& [key, text] : attributes_) {
    if (key.rfind(prefix, 0) == 0) found.emplace_back(key.substr(prefix.size()), text);
  }
  return found;
}

void AttributeReader::RefuseAllBut(const std::vector<const Argument*>& arguments) const {
  for (const auto& [key, text] : attributes_) {
    const auto is_it = [name = Text(key)](const Argument* each) { return name == each->name; };
    if (IsHidden(key) || std::any_of(arguments.begin(), arguments.end(), is_it)) continue;
    std::vector<const char*> names;
    for (const Argument* each : arguments) {
      if (each->description) names.push_back(each->name);
    }
    Refuse("unknown argument " + Quote(key) + " with value " + Quote(text) +
           "; the arguments are " + Join(names));
  }
}

}  // namespace dropblock::ops
