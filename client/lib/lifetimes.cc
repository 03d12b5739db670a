// The calls of a Decoder that begin and end sequences.
#include <algorithm>

#include "connection.h"
#include "decoder_core.h"
#include "failures.h"
#include "forks.h"
#include "kernels/base/status_macros.h"
#include "mla/decoder.h"

namespace mla {
namespace {

constexpr int64_t kMaxNameBytes = 256 - 33;  // An id's limit, less what is added to the name.

// `found` is what the server says that a new sequence holds, and empty if it was not told any keys.
absl::Status RecordFound(TrackedSequence& sequence, const auto& found) {
  std::vector<uint32_t>& lengths = DecoderCore::RecordOf(sequence).lengths;
  if (!found.empty() && found.size() != std::ssize(lengths)) {
    return absl::FailedPreconditionError("the server's layers have changed: open another Decoder");
  }
  std::ranges::copy(found, lengths.begin());
  return absl::OkStatus();
}

absl::StatusOr<v1::CreateSequencesResponse> SendCreates(const Client& client,
                                                        const v1::CreateSequencesRequest& request,
                                                        const CallOptions& options) {
  if (request.items_size() > 1) return client.CreateFromPages(request, options);
  v1::CreateSequencesResponse response;
  MLA_ASSIGN_OR_RETURN(*response.add_items(), client.CreateFromPages(request.items(0), options));
  return response;
}

// For the first of `sequences`, and as many more as max_page_keys allows.
absl::StatusOr<v1::CreateSequencesRequest> CreatesFor(const DecoderCore& core,
                                                      std::span<const TrackedSequence> sequences,
                                                      std::span<const Prompt> prompts) {
  const v1::Limits& limits = core.client.limits();
  v1::CreateSequencesRequest request;
  size_t all_keys = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    MLA_ASSIGN_OR_RETURN(std::string keys, core.KeysOf(prompts[i], limits.max_sequence_tokens()));
    all_keys += keys.size() / kPageKeyBytes;
    if (all_keys > limits.max_page_keys()) break;
    v1::CreateSequenceRequest& item = *request.add_items();
    DecoderCore::Name(item, sequences[i]);
    item.set_page_keys(std::move(keys));
  }
  return request;
}

absl::Status CreateGroup(DecoderCore& core, std::span<TrackedSequence> group,
                         const v1::CreateSequencesRequest& request, const CallOptions& options) {
  absl::StatusOr<v1::CreateSequencesResponse> response;
  MLA_RETURN_IF_ERROR(core.RunCreation(group, {}, options, [&] {
    return (response = SendCreates(core.client, request, options)).status();
  }));
  for (int i = 0; i < request.items_size(); ++i) {
    if (request.items(i).page_keys().empty()) continue;
    if (!response.ok()) {  // The reply to the attempt that made them was lost.
      absl::StatusOr<v1::GetSequenceResponse> held;
      MLA_RETURN_IF_ERROR(core.Run(std::array{&group[i]}, options, [&] {
        return (held = core.client.GetSequence(group[i].id(), options)).status();
      }));
      MLA_RETURN_IF_ERROR(RecordFound(group[i], held->lengths()));
    } else if (i < response->items_size()) {
      MLA_RETURN_IF_ERROR(RecordFound(group[i], response->items(i).lengths()));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckCount(const Client& client, size_t count) {
  return CheckRange("count", static_cast<int64_t>(count), 0, client.limits().max_sequences(),
                    "max_sequences");
}

// The length to ask the server for, if one suits every layer.
std::optional<uint32_t> SharedLength(const Decoder::Prefix& prefix) {
  const auto [shortest, longest] = std::ranges::minmax(prefix.sequence->lengths());
  if (!prefix.length && shortest == longest) return longest;  // It then shares no unrecorded row.
  return prefix.length;
}

absl::Status SendForks(const Client& client, std::span<const Decoder::Prefix> parents,
                       std::span<const TrackedSequence> forks, const CallOptions& options) {
  v1::ForkSequencesRequest request;
  for (size_t i = 0; i < forks.size(); ++i) {
    v1::ForkSequenceRequest& item = *request.add_items();
    DecoderCore::Name(item, forks[i]);
    item.set_parent_id(parents[i].sequence->id());
    item.set_parent_owner(DecoderCore::OwnerOf(*parents[i].sequence));
    if (const auto length = SharedLength(parents[i])) item.set_length(*length);
  }
  return forks.size() == 1 ? client.ForkSequence(request.items(0), options)
                           : client.ForkSequences(request, options);
}

}  // namespace

absl::StatusOr<TrackedSequence> Decoder::Create(const std::string& name,
                                                const CallOptions& options) const {
  MLA_ASSIGN_OR_RETURN(std::vector<TrackedSequence> created, Create(1, name, options));
  return std::move(created[0]);
}

absl::StatusOr<std::vector<TrackedSequence>> Decoder::Create(size_t count, const std::string& name,
                                                             const CallOptions& options) const {
  MLA_RETURN_IF_ERROR(CheckCount(core_->client, count));
  return CreateFrom(std::vector<Prompt>(count), name, options);
}

absl::StatusOr<std::vector<TrackedSequence>> Decoder::CreateFrom(const std::vector<Prompt>& prompts,
                                                                 const std::string& name,
                                                                 const CallOptions& options) const {
  const size_t count = prompts.size();
  MLA_RETURN_IF_ERROR(
      CheckRange("the size of name", std::ssize(name), 0, kMaxNameBytes, "in bytes"));
  MLA_RETURN_IF_ERROR(CheckCount(core_->client, count));
  // If a call fails, their destructors release what the server may have made.
  std::vector<TrackedSequence> created;
  while (created.size() < count) created.push_back({core_, name, TrackedSequence::NewId(name)});
  MLA_RETURN_IF_ERROR(core_->InGroups(count, options, [&](size_t first, size_t size) {
    for (const size_t end = first + size; first < end;) {
      const std::span left = std::span(created).subspan(first, end - first);
      MLA_ASSIGN_OR_RETURN(const v1::CreateSequencesRequest request,
                           CreatesFor(*core_, left, std::span(prompts).subspan(first)));
      MLA_RETURN_IF_ERROR(CreateGroup(*core_, left.first(request.items_size()), request, options));
      first += request.items_size();
    }
    return absl::OkStatus();
  }));
  return created;
}

absl::StatusOr<std::vector<TrackedSequence>> Decoder::Fork(const std::vector<Prefix>& parents,
                                                           const CallOptions& options) const {
  MLA_ASSIGN_OR_RETURN(const auto sequences, core_->Gather(parents, [](const Prefix& prefix) {
    MLA_RETURN_IF_ERROR(DecoderCore::CheckNotReader(*prefix.sequence));
    return CheckRange("length", prefix.length.value_or(0), 0,
                      std::ranges::min(prefix.sequence->lengths()), "the shortest layer");
  }));
  // If a call fails, their destructors release what the server may have made.
  std::vector<TrackedSequence> forks;
  for (const auto& [parent, length] : parents) {
    const std::string& name = parent->record_.name;
    forks.push_back({core_, name, TrackedSequence::NewId(name)});
    DecoderCore::Record& record = forks.back().record_;
    record.lengths = parent->lengths();
    record.trees = parent->record_.trees;
    for (uint32_t layer = 0; length && layer < core_->layers; ++layer) record.Cut(layer, *length);
    // Without one length it also gets any rows that the parent's failed calls have left. Readers
    // must wait for the write that replaces them.
    if (parent->record_.epoch > 0 && !SharedLength({parent, length})) record.epoch = 1;
  }
  MLA_RETURN_IF_ERROR(core_->InGroups(forks.size(), options, [&](size_t first, size_t size) {
    const std::span group = std::span(forks).subspan(first, size);
    return core_->RunCreation(group, std::span(sequences).subspan(first, size), options, [&] {
      return SendForks(core_->client, std::span(parents).subspan(first, size), group, options);
    });
  }));
  return forks;
}

absl::StatusOr<TrackedSequence> Decoder::Attach(const std::string& id,
                                                const CallOptions& options) const {
  // Its forks are named after it, if there is room.
  TrackedSequence sequence(core_, std::ssize(id) <= kMaxNameBytes ? id : "sequence", id);
  if (absl::Status outcome = sequence.TakeOver(options); !outcome.ok()) {
    sequence.Detach();
    return outcome;
  }
  return sequence;
}

absl::StatusOr<std::vector<TrackedSequence>> Decoder::Readers(
    const std::vector<std::string>& shares) const {
  MLA_RETURN_IF_ERROR(CheckNotForked());
  MLA_RETURN_IF_ERROR(
      ClientConnection::Of(core_->client).Require(v1::FEATURE_READERS, "a reader was asked for"));
  std::vector<TrackedSequence> readers;
  for (const std::string& share : shares) {
    MLA_ASSIGN_OR_RETURN(TrackedSequence reader, TrackedSequence::ReaderOf(core_, share));
    readers.push_back(std::move(reader));
  }
  return readers;
}

absl::Status Decoder::Release(const std::vector<TrackedSequence*>& sequences,
                              const CallOptions& options) const {
  for (const TrackedSequence* sequence : sequences) {
    if (sequence == nullptr || (sequence->core_ && sequence->core_ != core_)) {
      return absl::InvalidArgumentError("a sequence is null or of another Decoder");
    }
  }
  std::vector<OwedReleases::Release> releases;
  for (TrackedSequence* sequence : sequences) {
    if (sequence->core_ && sequence->is_ours_to_release()) {
      releases.push_back(DecoderCore::ReleaseOf(*sequence));
    }
    sequence->Detach();
  }
  MLA_RETURN_IF_ERROR(CheckNotForked());
  absl::Status outcome = core_->InGroups(releases.size(), options, [&](size_t first, size_t size) {
    return core_->Run({}, options, [&] {
      return core_->releases.Send(std::span(releases).subspan(first, size), options);
    });
  });
  if (!outcome.ok()) {
    for (const OwedReleases::Release& release : releases) core_->releases.Add(release);
    core_->releases.SendDue(DecoderCore::Clock::now());
  }
  return outcome;
}

}  // namespace mla
