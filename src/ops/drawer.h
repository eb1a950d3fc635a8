// What decides a DropBlock's masks, in a node of its own or in a fused one.
#pragma once

#include "ops/arguments.h"
#include "ops/options.h"
#include "ops/records.h"

namespace dropblock::ops {

inline const Argument kDropblockMode =
    ModeArgument("training", "Whether to drop only in training mode, or always.");
inline const Argument kUseRate{
    "use_rate", "boolean", "False",
    "For symbols: read p from an auxiliary state of shape (1,), given as rate=symbol."};

// What layers write into their nodes. See "In symbol files" in docs/mask-format.md.
inline const Argument kUseShare{"use_share", "boolean", "False"};
inline const Argument kUseCounter{"use_counter", "boolean", "False"};
inline const Argument kFirstCall{"first_call", "int"};
inline const Argument kLayer{"__layer__", "int"};

class MaskDrawer {
 public:
  // From GPUDropblock's attributes. Its settings follow the node's input number `data`.
  MaskDrawer(const AttributeReader& reader, uint32_t data);

  const DropRate& Rate() const { return options_.rate; }
  bool NeedsGenerators() const;
  bool NeedsScratch() const;
  Record* Follows() const { return record_.get(); }
  void CheckShape(const Sizes& data) const;

  // The call's mask, or nothing if it drops nothing. `view` is of the record. Draw it before asking
  // for the call's next, which may move the scratch space.
  std::optional<MaskParams> NextMask(const Call& call, RecordView* view) const;

 private:
  std::optional<MaskParams> ParamsFromAttributes(const Call& call) const;
  std::optional<MaskParams> ParamsFromRecord(const Call& call, RecordView& view) const;
  MaskParams ParamsOf(const MaskOptions& options, bool always, const Call& call) const;
  Settings OwnSettings() const;
  std::shared_ptr<Record> OwnRecord() const;

  const uint32_t data_;
  const MaskOptions options_;
  const Normalize normalize_;
  const bool always_, use_rate_, use_share_, use_counter_;
  // Makes the seed that of a sequence, from this call on.
  const std::optional<uint64_t> first_call_;
  const uint64_t revision_;
  std::shared_ptr<Record> record_;
};

}  // namespace dropblock::ops
