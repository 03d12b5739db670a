// Checks that several kinds of request share. For the convert files only.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <string>

#include "absl/hash/hash.h"
#include "kernels/base/status_macros.h"
#include "kernels/rows/shapes.h"
#include "server/base/errors.h"
#include "server/service/convert.h"

namespace mla {

template <typename Number>
std::span<const Number> SpanOf(const google::protobuf::RepeatedField<Number>& field) {
  return {field.data(), static_cast<size_t>(field.size())};
}

inline absl::Status CheckCount(absl::string_view field, int64_t value, absl::string_view limit_name,
                               int64_t limit) {
  if (value >= 1 && value <= limit) return absl::OkStatus();
  return InvalidRequest(field, " is ", value, ", expected 1 to ", limit, " (", limit_name, ")");
}

inline absl::Status CheckId(absl::string_view field, const std::string& id) {
  if (!id.empty() && id.size() <= kMaxSequenceIdBytes) return absl::OkStatus();
  return InvalidRequest(field, " has ", id.size(), " bytes, expected 1 to ", kMaxSequenceIdBytes);
}

inline absl::Status CheckPageKeys(const std::string& keys) {
  if (keys.size() % sizeof(PageKey) == 0 && keys.size() <= kMaxPageKeys * sizeof(PageKey)) {
    return absl::OkStatus();
  }
  return InvalidRequest("page_keys has ", keys.size(), " bytes, expected ", sizeof(PageKey),
                        " for each of at most ", kMaxPageKeys, " keys (max_page_keys)");
}

inline std::span<const PageKey> PageKeysIn(const std::string& keys) {
  return {reinterpret_cast<const PageKey*>(keys.data()), keys.size() / sizeof(PageKey)};
}

inline absl::Status CheckLayer(absl::string_view field, int64_t layer,
                               const BackendOptions& layout) {
  if (layer < layout.layers) return absl::OkStatus();
  return InvalidRequest(field, " is ", layer, ", expected 0 to ", layout.layers - 1, " (layers is ",
                        layout.layers, ")");
}

// A tensor's size does not tell its width: eight rows of 576 are as large as nine of 512.
inline absl::Status CheckRowWidth(uint32_t row_width, const BackendOptions& layout) {
  if (ShapeOfWidth(row_width) == layout.shape) return absl::OkStatus();
  return InvalidRequest("row_width is ", row_width, row_width == 0 ? ", which means 576" : "",
                        ", but this server's rows are ", layout.shape.key_width,
                        " wide (--row-width)",
                        row_width == 0 ? ": the client may be too old for it" : "");
}

// Returns how many of a result's `bytes` the reply will carry: all, unless they go to `span`.
inline absl::StatusOr<int64_t> CheckOutput(const char* field, bool is_set,
                                           const v1::RegionSpan& span, int64_t bytes,
                                           CallTensors& tensors) {
  if (!is_set) return bytes;
  MLA_RETURN_IF_ERROR(tensors.AddOutput(field, span, bytes));
  return 0;
}

// Checks the number of a request's items, and each with `check`, whose messages start with the name
// of one of the item's fields.
template <typename Message, typename Check>
absl::Status CheckItems(const Message& request, Check check) {
  MLA_RETURN_IF_ERROR(CheckItemCount(request.items_size()));
  for (int i = 0; i < request.items_size(); ++i) {
    if (const absl::Status status = check(request.items(i)); !status.ok()) {
      return Prefixed(FieldPrefix{i} + "", status);
    }
  }
  return absl::OkStatus();
}

// Refuses a sequence that is in two items, if either `changes` it. `how` says what they do to it.
// For a request that has passed CheckItems.
template <typename Message, typename Changes>
absl::Status CheckNamedOnce(const Message& request, const char* how, Changes changes) {
  if (request.items_size() == 1) return absl::OkStatus();
  // An open-addressed table of item numbers, at most a quarter full: a map would take four times as
  // long, on every call's path.
  std::array<int16_t, 4 * kMaxItems> table;
  const size_t size = 4 * std::bit_ceil<size_t>(request.items_size());
  std::fill_n(table.begin(), size, -1);
  for (int i = 0; i < request.items_size(); ++i) {
    const auto& item = request.items(i);
    size_t bucket = absl::Hash<SequenceId>()(item.sequence_id()) & (size - 1);
    while (table[bucket] >= 0 && request.items(table[bucket]).sequence_id() != item.sequence_id()) {
      bucket = (bucket + 1) & (size - 1);
    }
    if (table[bucket] < 0) table[bucket] = static_cast<int16_t>(i);
    const int first = table[bucket];
    if (first != i && (changes(item) || changes(request.items(first)))) {
      return InvalidRequest("items[", i, "].sequence_id ", Quoted(item.sequence_id()),
                            " is also in items[", first, "], but a sequence that is ", how,
                            " may appear only once");
    }
  }
  return absl::OkStatus();
}

template <typename Message>
absl::Status CheckNamedOnce(const Message& request, const char* how) {
  return CheckNamedOnce(request, how, [](const auto&) { return true; });
}

}  // namespace mla
