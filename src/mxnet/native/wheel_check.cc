#include "mxnet/native/wheel_check.h"

#include <dlfcn.h>
#include <elf.h>

#include <fstream>
#include <stdexcept>

namespace dropblock::wheel {
namespace {

void Require(bool condition, const std::string& otherwise) {
  if (condition) return;
  throw std::runtime_error("this MXNet " + otherwise);
}

// Returns the compilers' signatures from the .comment section of an ELF file. It leaves out
// kVendorCompiler, which cannot have built MXNet's own code.
std::vector<std::string> Compilers(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const auto read = [&](size_t offset, auto& value) {
    file.seekg(offset).read(reinterpret_cast<char*>(&value), sizeof(value));
  };
  const auto read_text = [&](size_t offset) {
    std::string text;
    std::getline(file.seekg(offset), text, '\0');
    return text;
  };
  Elf64_Ehdr header{};
  Elf64_Shdr names{}, section{};
  read(0, header);
  read(header.e_shoff + header.e_shstrndx * sizeof(names), names);
  std::vector<std::string> compilers;
  for (size_t i = 0; i < header.e_shnum && file; ++i) {
    read(header.e_shoff + i * sizeof(section), section);
    if (read_text(names.sh_offset + section.sh_name) != ".comment") continue;
    for (size_t at = 0; at < section.sh_size && file;) {
      const std::string text = read_text(section.sh_offset + at);
      at += text.size() + 1;
      if (!text.empty() && text.rfind(kVendorCompiler, 0) != 0) compilers.push_back(text);
    }
  }
  return compilers;
}

// Whether a node of the built-in Dropout has the layout that wheel_layouts.h describes. This checks
// plain numbers first, and follows the pointers to strings only once those numbers are right.
bool NodeLooksRight(const Api& api) {
  const auto node = CreateNode(api, "Dropout", {{"p", "0.25"}});
  Op* op = nullptr;
  api.get_op("Dropout", &op);
  const Dictionary& dict = node->attrs.dict;
  return node->attrs.op == op && op->num_inputs == 1 && op->num_outputs == 2 && dict.size == 1 &&
         node->inputs.empty() && node->control_deps.empty() && node->attrs.parsed.type &&
         dict.first && dict.first->key == "p" && dict.first->value == "0.25" &&
         op->name == "Dropout" && op->arguments.at(1).name == "p";
}

// Finds MXNet's functions, and throws if the build is not a known one. It dereferences none of
// MXNet's objects until the version, the compiler and the symbols have passed their checks.
Api Inspect() {
#ifndef __x86_64__
  Require(false, "is for another processor");
#endif
  void* library = dlopen("libmxnet.so", RTLD_LAZY | RTLD_NOLOAD);
  Require(library, "is not loaded as libmxnet.so");

  Api api;
  std::string missing;
  api.ForEach([&](auto& member, const std::string& symbol, bool required) {
    member = reinterpret_cast<std::decay_t<decltype(member)>>(dlsym(library, symbol.c_str()));
    if (!member && required) missing = symbol;
  });

  int version = 0;
  if (api.get_version) api.get_version(&version);
  Require(version >= kOldestVersion && version <= kNewestVersion,
          "has version " + std::to_string(version / 10000) + "." +
              std::to_string(version / 100 % 100) + "." + std::to_string(version % 100));

  Dl_info info{};
  dladdr(reinterpret_cast<void*>(api.get_version), &info);
  const auto compilers = Compilers(info.dli_fname);
  Require(!compilers.empty(), "does not say which compiler built it");
  for (const std::string& compiler : compilers) {
    Require(compiler.rfind(kCompiler, 0) == 0, "was built by " + compiler);
  }
  Require(missing.empty(), "does not export " + missing);
  Require(NodeLooksRight(api), "lays out its graph nodes differently");
  return api;
}

}  // namespace

const Api& Mxnet() {
  static const Api api = Inspect();
  return api;
}

int CountFromEnvironment(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text && *text ? std::max(atoi(text), 1) : otherwise;
}

std::shared_ptr<Node> CreateNode(
    const Api& api, const char* name,
    const std::vector<std::pair<std::string, std::string>>& attributes) {
  std::vector<const char*> keys, values;
  for (const auto& [key, value] : attributes) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  Op* op;
  Symbol* symbol;
  if (api.get_op(name, &op) ||
      api.create_symbol(op, keys.size(), keys.data(), values.data(), &symbol)) {
    throw std::runtime_error(std::string("MXNet could not create a node of ") + name);
  }
  const std::shared_ptr<Node> node = symbol->outputs.at(0).node;
  api.free_symbol(symbol);
  return node;
}

}  // namespace dropblock::wheel
