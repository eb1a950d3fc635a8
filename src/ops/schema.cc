#include "ops/schema.h"

#include <iomanip>
#include <sstream>

#include "ops/json.h"

namespace dropblock::ops {
namespace {

std::string TypeOf(const Argument& argument) {
  const std::string quote = argument.choices.size() ? "'" : "";
  std::string type;
  for (const char* choice : argument.choices)
    type += (type.empty() ? "{'" : ", '") + (choice + quote);
  type = (type.empty() ? argument.type : type + "}") + ", optional";
  return argument.default_text ? type + ", default=" + quote + argument.default_text + quote : type;
}

// Python reads the JSON leniently, so line breaks need no escaping.
std::string Text(const char* text) {
  std::ostringstream quoted;
  text ? quoted << std::quoted(text) : quoted << "null";
  return quoted.str();
}

std::string Flag(bool value) { return value ? "true" : "false"; }

}  // namespace

std::shared_ptr<const Operator> Parse(const Schema& schema, const Attributes& attributes) {
  AttributeReader reader(attributes);
  if (schema.IsPublic()) reader.RefuseAllBut(schema.arguments);
  return schema.create(schema, reader);
}

std::vector<HelpEntry> HelpOf(const Schema& schema) {
  std::vector<HelpEntry> entries;
  for (const Port& port : schema.inputs) {
    if (port.description) entries.push_back({port.name, "NDArray-or-Symbol", port.description});
  }
  for (const Argument* argument : schema.arguments) {
    if (!argument->description) continue;
    entries.push_back({argument->name, TypeOf(*argument), argument->description});
  }
  return entries;
}

std::string ToJson(const Schema& schema) {
  const auto port = [](const Port& each) {
    static const char* const kRoles[] = {"data", "shape", "mask", "setting", "state"};
    return JsonRow({Text(each.name), Text(kRoles[int(each.role)]),
                    Text(each.flag ? each.flag->name : nullptr), std::to_string(each.size)});
  };
  const auto argument = [](const Argument* each) {
    return JsonRow(
        {Text(each->name), Text(each->type), Text(each->default_text), Text(each->if_none)});
  };
  const auto help = [](const HelpEntry& each) {
    return JsonRow(
        {Text(each.name.c_str()), Text(each.type.c_str()), Text(each.description.c_str())});
  };
  return JsonRow({Text(schema.name), Text(schema.description), JsonList(HelpOf(schema), help),
                  JsonList(schema.inputs, port), JsonList(schema.outputs, port),
                  JsonList(schema.arguments, argument), Flag(schema.draws),
                  Flag(schema.can_be_layer), Text(schema.passes_through)});
}

}  // namespace dropblock::ops
