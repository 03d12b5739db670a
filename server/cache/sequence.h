// One sequence's state, and the rules for what may be asked of it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/cache/operation.h"
#include "server/cache/page_table.h"

namespace mla {

// A field of the request, for messages: "position", or "items[3].position".
struct FieldPrefix {
  int32_t item = -1;

  std::string operator+(absl::string_view field) const;
};

// The fields by which a request names a sequence and gives its owner, for messages.
struct NamingFields {
  FieldPrefix prefix;
  const char* id = "sequence_id";
  const char* owner = "owner";
};

struct Sequence {
  Sequence(int32_t layers, Owner first_owner)
      : owner(first_owner), lengths(layers), revisions(layers) {}

  int32_t LongestLayer() const;
  int32_t LongestLayerBut(int32_t layer) const;

  SequenceState State() const;

  // These return what the wire contract says for a call that the sequence's state does not allow.
  absl::Status CheckRevision(SequenceId id, int32_t layer, uint64_t revision,
                             FieldPrefix prefix = {}) const;
  absl::Status CheckWrite(SequenceId id, int32_t layer, const NewRows& write,
                          FieldPrefix prefix = {}) const;
  // The write, and the rows that the item asks to see.
  absl::Status CheckItem(int32_t layer, const DecodeOp::Item& item, FieldPrefix prefix) const;
  // Takes the length and revision of a write that has passed CheckWrite. A caller that gives no
  // owner and raises the revision has taken the sequence over.
  void Accept(int32_t layer, const NewRows& write, Owner caller);

  Owner owner;
  PageList list;  // Just enough pages for the longest layer, and for what is reserved.
  int32_t reserved_tokens = 0;
  Clock::duration last_named{};  // On the directory's clock.
  std::vector<int32_t> lengths;
  std::vector<uint64_t> revisions;  // The highest that each layer has accepted.
  uint64_t last_step = 0;           // The last step that uses its pages or entries.
};

// "`field` is `given`, but sequence `id` has another owner", or has none.
absl::Status NotOwnerError(absl::string_view field, Owner given, SequenceId id, Owner actual);

// "`field` is `value`, past the length ...", with the given code.
absl::Status PastLengthError(absl::StatusCode code, absl::string_view field, int64_t value,
                             SequenceId id, int32_t layer, int64_t length);

}  // namespace mla
