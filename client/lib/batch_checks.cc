#include "batch_checks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "chain.h"
#include "decode_call.h"
#include "failures.h"
#include "kernels/base/status_macros.h"
#include "vectors.h"

namespace mla {
namespace {

// The server may hold more rows than are recorded, so it cannot make these checks for us. Takes the
// item's share off the front of `listed`.
absl::Status CheckRowsAreRecorded(const Decoder::Item& item, int64_t length,
                                  std::span<const int32_t>& listed) {
  for (const uint32_t visible : item.visible_rows) {
    MLA_RETURN_IF_ERROR(CheckRange("visible_rows", visible, 0, length, "the length"));
  }
  if (!item.parents.empty()) {
    MLA_RETURN_IF_ERROR(CheckRange("the size of parents", std::ssize(item.parents),
                                   item.query_tokens, length, "query_tokens to the length"));
  }
  if (!IsChain(item.parents) && item.new_rows == 0 && !item.sequence->is_reader()) {
    return absl::InvalidArgumentError("new_rows is 0, but a tree's last token must be new");
  }
  const size_t count = size_t{item.query_tokens} * item.listed_rows;
  if (count > listed.size()) {
    return absl::InvalidArgumentError(absl::StrCat("listed_rows needs ", count, " positions, and ",
                                                   listed.size(), " of the batch's are left"));
  }
  const int32_t highest = count == 0 ? -1 : std::ranges::max(listed.first(count));
  listed = listed.subspan(count);
  return CheckRange("listed_rows' highest position", highest, -1, length - 1, "the last row");
}

// What the server would check, if it were sent the item whole.
absl::Status CheckItemIsWellFormed(const Decoder::Item& item, const v1::Limits& limits) {
  MLA_RETURN_IF_ERROR(CheckRange("query_tokens", item.query_tokens, 0, limits.max_sequence_tokens(),
                                 "max_sequence_tokens"));
  if (item.query_tokens == 0 && item.new_rows > 0) {
    return absl::InvalidArgumentError("query_tokens is 0, so new_rows must be too: use Write");
  }
  if (!item.visible_rows.empty() && item.visible_rows.size() != item.query_tokens) {
    return absl::InvalidArgumentError(absl::StrCat("visible_rows has ", item.visible_rows.size(),
                                                   " entries, expected ", item.query_tokens));
  }
  if (!item.parents.empty() && (!item.visible_rows.empty() || item.listed_rows > 0)) {
    return absl::InvalidArgumentError(
        "parents is set, so visible_rows and listed_rows must not be");
  }
  return absl::OkStatus();
}

// A layer that ends with a tree takes only more of that tree, or tokens that name their own rows.
absl::Status CheckItemRespectsTree(const Decoder::Item& item, uint32_t layer) {
  const std::vector<int32_t>& tree = DecoderCore::RecordOf(*item.sequence).trees[layer];
  const bool names_rows = !item.visible_rows.empty() || item.listed_rows > 0;
  const bool grows_tree = item.parents.size() == tree.size() + item.new_rows &&
                          std::equal(tree.begin(), tree.end(), item.parents.begin());
  if (item.query_tokens == 0 || names_rows || grows_tree) return absl::OkStatus();
  return DecoderCore::CheckNoTree(*item.sequence, layer);
}

absl::Status CheckIndex(const DecoderCore& core, const Decoder::Batch& batch,
                        const Decoder::Index& index, size_t tokens) {
  if (core.CountIndexLayers({&batch.layer, 1}) == 0) {
    return absl::InvalidArgumentError(absl::StrCat("index is set, but layer ", batch.layer,
                                                   " is not one of the server's index_layers"));
  }
  if (!batch.listed_rows.empty())
    return absl::InvalidArgumentError("index is set, so listed_rows must not be");
  const v1::Limits& limits = core.client.limits();
  MLA_RETURN_IF_ERROR(
      CheckRange("index.heads", index.heads, 1, limits.max_index_heads(), "max_index_heads"));
  MLA_RETURN_IF_ERROR(
      CheckRange("index.top_k", index.top_k, 1, limits.max_listed_rows(), "max_listed_rows"));
  if (index.weights.size() != tokens * index.heads) {
    return absl::InvalidArgumentError(absl::StrCat("index.weights has ", index.weights.size(),
                                                   " entries, expected ", tokens * index.heads));
  }
  return CheckVectors(kIndexVectorShape, "index.query", index.query, tokens * index.heads);
}

// What the items need of the batch as a whole. `unused_listed` is what they left of its list.
absl::Status CheckTensors(const DecoderCore& core, const Decoder::Batch& batch,
                          size_t unused_listed) {
  const RowShape shape = core.shape;
  size_t tokens = 0;
  size_t written = 0;
  bool has_readers = false;
  std::vector<TrackedSequence*> growing;
  for (const Decoder::Item& item : batch.items) {
    tokens += item.query_tokens;
    has_readers = has_readers || item.sequence->is_reader();
    if (!item.sequence->is_reader()) written += item.new_rows;
    if (item.new_rows > 0) growing.push_back(item.sequence);
  }
  if (has_readers && written > 0) {
    return absl::InvalidArgumentError("the batch has readers, so no other item may have new_rows");
  }
  std::ranges::sort(growing);
  const auto grows = [&](const Decoder::Item& item) {
    return std::ranges::binary_search(growing, item.sequence);
  };
  if (std::ranges::adjacent_find(growing) != growing.end() ||
      std::ranges::count_if(batch.items, grows) != std::ssize(growing)) {
    return absl::InvalidArgumentError("a sequence that has new_rows may appear only once");
  }
  MLA_RETURN_IF_ERROR(CheckVectors(shape, "query", batch.query, tokens * batch.heads));
  if (!has_readers) {
    MLA_RETURN_IF_ERROR(CheckVectors(shape, "new_rows", batch.new_rows, written));
    MLA_RETURN_IF_ERROR(
        core.CheckIndexKeys("new_index_keys", batch.new_index_keys, {&batch.layer, 1}, written));
  }
  if (batch.index) MLA_RETURN_IF_ERROR(CheckIndex(core, batch, *batch.index, tokens));
  if (unused_listed > 0) {
    return absl::InvalidArgumentError(absl::StrCat("listed_rows has ", batch.listed_rows.size(),
                                                   " positions, expected ",
                                                   batch.listed_rows.size() - unused_listed));
  }
  const size_t output_bytes = tokens * TokenOutputBytes(shape, batch);
  if (batch.output_to.empty() || batch.output_to.size() == output_bytes) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("output_to has ", batch.output_to.size(), " bytes, expected ", output_bytes));
}

}  // namespace

absl::StatusOr<std::vector<TrackedSequence*>> CheckBatch(const DecoderCore& core,
                                                         const Decoder::Batch& batch) {
  const v1::Limits& limits = core.client.limits();
  MLA_RETURN_IF_ERROR(core.CheckLayer(batch.layer));
  MLA_RETURN_IF_ERROR(CheckRange("heads", batch.heads, 1, limits.max_heads(), "max_heads"));
  std::span<const int32_t> listed = batch.listed_rows;
  const auto check_item = [&](const Decoder::Item& item) {
    MLA_RETURN_IF_ERROR(CheckItemIsWellFormed(item, limits));
    MLA_RETURN_IF_ERROR(CheckItemRespectsTree(item, batch.layer));
    MLA_RETURN_IF_ERROR(core.CheckRoom(*item.sequence, batch.layer, item.new_rows));
    return CheckRowsAreRecorded(item, item.sequence->lengths()[batch.layer] + item.new_rows,
                                listed);
  };
  MLA_ASSIGN_OR_RETURN(auto sequences, core.Gather(batch.items, check_item));
  MLA_RETURN_IF_ERROR(CheckTensors(core, batch, listed.size()));
  return sequences;
}

}  // namespace mla
