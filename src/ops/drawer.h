// MaskDrawer works out which mask each call of a DropBlock draws. GPUDropblock has one drawer, and
// the fused operator has one for each DropBlock in it.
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

// The attributes that layers write into their nodes. See "In symbol files" in docs/mask-format.md.
inline const Argument kUseShare{"use_share", "boolean", "False"};
inline const Argument kUseCounter{"use_counter", "boolean", "False"};
inline const Argument kFirstCall{"first_call", "int"};
inline const Argument kLayer{"__layer__", "int"};

class MaskDrawer {
 public:
  // `reader` holds GPUDropblock's attributes. `data` is the index of the node's input that holds
  // the data. Any rate, share and counter inputs come right after that input.
  MaskDrawer(const AttributeReader& reader, uint32_t data);

  const DropRate& Rate() const { return options_.rate; }
  bool NeedsGenerators() const;
  bool NeedsScratch() const;
  Record* Follows() const { return record_.get(); }
  void CheckShape(const Sizes& data) const;

  // Returns the parameters of the call's mask, or an empty optional if the call drops nothing.
  // `view` is the call's view of this drawer's record (see records.h), or null if there is no
  // record. Draw the mask before asking any drawer for another mask in the same call, because that
  // may move the scratch space.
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
  // The number of the node's first call in a seeded sequence. If it is set, the seed stands for a
  // sequence of masks, with a new mask for each call.
  const std::optional<uint64_t> first_call_;
  const uint64_t revision_;
  std::shared_ptr<Record> record_;
};

}  // namespace dropblock::ops
