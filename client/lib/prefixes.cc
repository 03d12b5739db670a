// Page keys, and the publishing of a sequence's pages under them.
#include <openssl/evp.h>

#include <algorithm>
#include <array>

#include "connection.h"
#include "decoder_core.h"
#include "failures.h"
#include "kernels/base/status_macros.h"
#include "mla/prompt.h"

namespace mla {
namespace {

constexpr char kKeyDomain[] = "mla-serve page key 1";  // Its terminating zero counts.

void AppendWords(std::string& bytes, std::span<const uint32_t> words) {
  bytes.append(reinterpret_cast<const char*>(words.data()), words.size_bytes());
}

absl::Status ReplaceByDigest(std::string& bytes) {
  std::array<uint8_t, kPageKeyBytes> digest;
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    return absl::FailedPreconditionError("OpenSSL cannot compute a SHA-256");
  }
  bytes.assign(digest.begin(), digest.end());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> PageKeysOf(const Prompt& prompt, uint32_t page_tokens) {
  if (page_tokens == 0) return absl::InvalidArgumentError("page_tokens is 0, expected at least 1");
  std::string link(kKeyDomain, sizeof kKeyDomain);
  AppendWords(link, {&page_tokens, 1});
  link += prompt.prefix_namespace;
  MLA_RETURN_IF_ERROR(ReplaceByDigest(link));
  std::string keys;
  for (size_t page = 0; page < prompt.tokens.size() / page_tokens; ++page) {
    AppendWords(link, prompt.tokens.subspan(page * page_tokens, page_tokens));
    MLA_RETURN_IF_ERROR(ReplaceByDigest(link));
    keys += link;
  }
  return keys;
}

absl::StatusOr<std::string> DecoderCore::KeysOf(const Prompt& prompt, size_t most_tokens) const {
  if (!client.Supports(v1::FEATURE_PREFIX_CACHE)) return "";
  const uint32_t page_tokens = ClientConnection::Of(client).page_tokens();
  const size_t tokens = std::min(
      {prompt.tokens.size(), most_tokens, size_t{client.limits().max_page_keys()} * page_tokens});
  return PageKeysOf({prompt.tokens.first(tokens), prompt.prefix_namespace}, page_tokens);
}

absl::StatusOr<uint32_t> TrackedSequence::Publish(const Prompt& prompt,
                                                  const CallOptions& options) {
  MLA_RETURN_IF_ERROR(CheckOpen());
  MLA_RETURN_IF_ERROR(DecoderCore::CheckNotReader(*this));
  // The server would also take rows that a failed call has left, and a tree's branches.
  size_t sound_rows = SIZE_MAX;
  for (uint32_t layer = 0; layer < core_->layers; ++layer) {
    sound_rows = std::min(sound_rows, lengths()[layer] - record_.trees[layer].size());
  }
  uint32_t published = 0;
  MLA_RETURN_IF_ERROR(core_->Run(std::array{this}, options, [&]() -> absl::Status {
    // After a restart with larger pages, a key for the old size would stand for too few tokens.
    MLA_RETURN_IF_ERROR(core_->KnowServer(std::array{this}, options));
    v1::PublishPagesRequest request;
    DecoderCore::Name(request, *this);
    request.set_revision(record_.revision);
    MLA_ASSIGN_OR_RETURN(*request.mutable_page_keys(), core_->KeysOf(prompt, sound_rows));
    if (request.page_keys().empty()) return absl::OkStatus();
    MLA_ASSIGN_OR_RETURN(const auto response, core_->client.PublishPages(request, options));
    published = response.pages() * ClientConnection::Of(core_->client).page_tokens();
    return absl::OkStatus();
  }));
  return published;
}

}  // namespace mla
