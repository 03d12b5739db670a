#include "server/store/records.h"

#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/rows/names.h"
#include "server/cache/cache_layout.h"

namespace mla {
namespace {

static_assert(std::endian::native == std::endian::little);

class BodyWriter {
 public:
  explicit BodyWriter(const Shelves& shelves) : shelves_(shelves) {}

  template <typename... Fields>
  void Put(const Fields&... fields) {
    (body_.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  }
  void PutShelf(int32_t shelf) { Put(shelf, shelves_.ChecksumOf(shelf).value_or(0)); }
  std::string Finish() && { return std::move(body_); }

 private:
  const Shelves& shelves_;
  std::string body_;
};

// Past the end it gives zeros, and is no longer ok.
class BodyReader {
 public:
  BodyReader(const std::string& body, Shelves& shelves) : left_(body), shelves_(shelves) {}

  template <typename Field>
  Field Get() {
    Field field = {};
    ok_ &= left_.size() >= sizeof field;
    if (ok_) {
      std::memcpy(&field, left_.data(), sizeof field);
      left_ = left_.subspan(sizeof field);
    }
    return field;
  }
  int32_t GetCount(int32_t most) {
    const auto count = Get<int32_t>();
    ok_ &= count >= 0 && count <= most;
    return ok_ ? count : 0;
  }
  int32_t GetShelf() {
    const int32_t shelf = GetCount(kMaxStorePages);
    const auto checksum = Get<uint64_t>();
    if (ok_) shelves_.SetChecksum(shelf, checksum);
    return shelf;
  }

  bool ok() const { return ok_; }
  bool more() const { return ok_ && !left_.empty(); }

 private:
  std::span<const char> left_;
  Shelves& shelves_;
  bool ok_ = true;
};

}  // namespace

std::string GeometryOf(const BackendOptions& layout) {
  return absl::StrCat(
      "--kv-format=", NameOf(layout.format), " --row-width=", layout.shape.key_width,
      " --layers=", layout.layers, " --page-tokens=", layout.page_tokens, " --index-keys=",
      layout.index_layers.empty() ? "false" : absl::StrJoin(layout.index_layers, ","));
}

// The sizes are those that the two encoders below put, and 32 for a record's name and checksum.
int64_t RecordBytes(Cache& cache) {
  size_t bytes = 80 * cache.pages().keys().by_page().size();
  cache.directory().ForEach([&](SequenceId id, const Sequence& sequence) {
    bytes += 32 + id.size() + 13 + 17 * sequence.fences.size() +
             8 * sequence.rollbacks.drops().size() + 12 * sequence.list.pages.size();
  });
  return static_cast<int64_t>(bytes);
}

std::string EncodeSequence(const StoredSequence& sequence, const Shelves& shelves) {
  BodyWriter body(shelves);
  body.Put(sequence.standing.owner, uint8_t{sequence.standing.behind});
  for (size_t layer = 0; layer < sequence.fences.size(); ++layer) {
    const Fence& fence = sequence.fences[layer];
    body.Put(sequence.standing.lengths[layer], fence.revision, fence.epoch,
             uint8_t{fence.kept_path});
  }
  body.Put(static_cast<int32_t>(sequence.rollbacks.drops().size()));
  for (const auto [epoch, position] : sequence.rollbacks.drops()) body.Put(epoch, position);
  for (const int32_t shelf : sequence.shelves) body.PutShelf(shelf);
  return std::move(body).Finish();
}

std::optional<StoredSequence> DecodeSequence(const std::string& body, const BackendOptions& layout,
                                             Shelves& shelves) {
  BodyReader reader(body, shelves);
  StoredSequence sequence = {{.owner = reader.Get<Owner>(), .behind = reader.Get<uint8_t>() != 0}};
  for (int32_t layer = 0; layer < layout.layers; ++layer) {
    sequence.standing.lengths.push_back(reader.GetCount(kMaxSequenceTokens));
    sequence.fences.push_back(
        {reader.Get<uint64_t>(), reader.Get<uint32_t>(), reader.Get<uint8_t>() != 0});
  }
  for (int32_t drops = reader.GetCount(Rollbacks::kRemembered + 1); drops > 0; --drops) {
    const auto epoch = reader.Get<uint32_t>();
    sequence.rollbacks.Note(epoch, reader.GetCount(kMaxSequenceTokens));
  }
  while (reader.more()) sequence.shelves.push_back(reader.GetShelf());
  const int64_t room = std::ssize(sequence.shelves) * layout.page_tokens;
  if (!reader.ok() || std::ranges::max(sequence.standing.lengths) > room) return std::nullopt;
  return sequence;
}

std::string EncodePrefixes(std::span<const PublishedPage> pages, const Shelves& shelves) {
  BodyWriter body(shelves);
  for (const PublishedPage& page : pages) {
    body.Put(page.key, page.previous, page.index);
    body.PutShelf(page.shelf);
  }
  return std::move(body).Finish();
}

std::vector<PublishedPage> DecodePrefixes(const std::string& body, Shelves& shelves) {
  BodyReader reader(body, shelves);
  std::vector<PublishedPage> pages;
  while (reader.more()) {
    pages.push_back({reader.Get<PageKey>(), reader.Get<PageKey>(),
                     reader.GetCount(kMaxSequenceTokens), reader.GetShelf()});
  }
  return reader.ok() ? pages : std::vector<PublishedPage>();
}

}  // namespace mla
