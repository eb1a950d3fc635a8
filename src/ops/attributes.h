// Reads attribute values, which arrive as the text that Python or a symbol file gave them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace dropblock::ops {

using Attributes = std::vector<std::pair<std::string, std::string>>;

// Throws the error that MXNet shows to the user, after the operator's name.
[[noreturn]] void Refuse(const std::string& reason);

std::string FormatTuple(const std::vector<int64_t>& values);

// Sets the function that receives warnings. By default they are printed to stderr.
void SetWarningHandler(void (*handler)(const char* message));
// Issues a warning, unless this process has already issued a warning with the same `topic`.
void WarnOnce(const char* topic, const std::string& message);

struct Argument {
  const char* name;
  const char* type;                    // the type's name, as Python's help spells it
  const char* default_text = nullptr;  // the value that is read if the attribute is absent or None
  const char* description = nullptr;   // the help text; an argument without it is private
  std::vector<const char*> choices = {};
  // A user may pass None to turn a feature off, although None means the default. `if_none` says
  // what to pass instead. If it is set, passing None gives a warning that ends with this advice.
  const char* if_none = nullptr;
};

// Reads typed values from a node's attributes. Each reading method refuses a bad value. If an
// argument has neither a value nor a default, the method returns an empty optional, or false for a
// flag.
class AttributeReader {
 public:
  explicit AttributeReader(const Attributes& attributes) : attributes_(attributes) {}

  bool IsGiven(const Argument& argument) const;
  // Returns the argument's text. The argument must have a value or a default.
  std::string TextOf(const Argument& argument) const;
  // Returns "name=value", for use in a message. The argument must have been given, and already
  // read, so that its text is known to be valid.
  std::string Describe(const Argument& argument) const;
  void RefuseTogether(const Argument& one, const Argument& other) const;

  std::optional<double> Number(const Argument& argument) const;
  std::optional<double> Fraction(const Argument& argument) const;
  // Reads a number above 0 and at most 1, or a sequence of one to `most` such numbers.
  std::optional<std::vector<double>> Shares(const Argument& argument, size_t most) const;
  std::optional<uint64_t> Unsigned(const Argument& argument,
                                   const char* expected = "an integer from 0 to 2**64 - 1",
                                   uint64_t most = UINT64_MAX) const;
  bool Flag(const Argument& argument) const;
  // Returns the index of the value among the argument's choices.
  std::optional<int> Choice(const Argument& argument) const;
  // Reads an integer or a sequence of integers, and refuses it unless `valid` accepts it.
  // `expected` describes the valid values, for the error message.
  std::optional<std::vector<int64_t>> Integers(const Argument& argument, const char* expected,
                                               bool (*valid)(const std::vector<int64_t>&)) const;

  // Returns the attributes whose names begin with `prefix`, with the prefix removed from each name.
  Attributes Under(const std::string& prefix) const;

  // Refuses any attribute that is not in `arguments`, except for hidden ones named `__*__`.
  void RefuseAllBut(const std::vector<const Argument*>& arguments) const;

 private:
  template <typename Parse>
  auto Read(const Argument& argument, const char* expected, Parse parse) const;

  const Attributes& attributes_;
};

}  // namespace dropblock::ops
