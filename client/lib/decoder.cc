#include "mla/decoder.h"

#include <algorithm>

#include "batch_checks.h"
#include "chain.h"
#include "completions.h"
#include "connection.h"
#include "decode_call.h"
#include "decoder_core.h"
#include "failures.h"
#include "forks.h"
#include "kernels/base/status_macros.h"
#include "row_shape.h"

namespace mla {
namespace {

// An older server would skip sinks, an index, or a tree's or a reader's fields, and give another
// result, and one may have replaced ours since we last asked.
absl::Status CheckServerKnowsFields(DecoderCore& core, const Decoder::Batch& batch,
                                    DecoderCore::Sequences sequences, const CallOptions& options) {
  const bool has_tree = !std::ranges::all_of(
      batch.items, [](const Decoder::Item& item) { return IsChain(item.parents); });
  const bool has_reader = std::ranges::any_of(sequences, &TrackedSequence::is_reader);
  if (!has_tree && !has_reader && batch.sinks.empty() && !batch.index) return absl::OkStatus();
  MLA_RETURN_IF_ERROR(core.KnowServer(sequences, options));
  const ClientConnection& server = ClientConnection::Of(core.client);
  if (!batch.sinks.empty()) MLA_RETURN_IF_ERROR(server.Require(v1::FEATURE_SINKS, "sinks is set"));
  return server.CheckSupported(has_tree, has_reader);
}

// Makes the call, whose batch has been checked, and records what it has written.
absl::Status RunDecode(DecoderCore& core, DecodeCall& call, const Decoder::Batch& batch,
                       DecoderCore::Sequences sequences, const CallOptions& options) {
  for (const Decoder::Item& item : batch.items) {
    if (item.new_rows == 0) continue;
    DecoderCore::Record& record = DecoderCore::RecordOf(*item.sequence);
    ++record.revision;
    record.unfinished[batch.layer] = {};  // Its rows may be overwritten.
  }
  uint64_t rewinds = DecoderCore::CountRewinds(sequences);
  absl::Status outcome = core.Run(sequences, options, [&] {
    if (const uint64_t now = DecoderCore::CountRewinds(sequences);
        std::exchange(rewinds, now) != now) {
      call.ForgetAnswers();
    }
    MLA_RETURN_IF_ERROR(CheckServerKnowsFields(core, batch, sequences, options));
    return call.Attempt();
  });
  if (!outcome.ok()) {
    std::vector<TrackedSequence*> written;
    for (const Decoder::Item& item : batch.items) {
      if (item.new_rows > 0 && !item.sequence->is_reader()) written.push_back(item.sequence);
    }
    if (call.is_cut() && KindOf(outcome) == FailureKind::kCacheFull) {
      core.FreeUnrecordedRows(written);
    }
    DecoderCore::DisownRows(written);
    return outcome;
  }
  for (const Decoder::Item& item : batch.items) {
    if (item.new_rows == 0) continue;
    DecoderCore::Record& record = DecoderCore::RecordOf(*item.sequence);
    record.acknowledged = record.revision;
    record.lengths[batch.layer] += item.new_rows;
    record.trees[batch.layer].clear();
    if (!IsChain(item.parents)) record.trees[batch.layer] = item.parents;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Decoder> Decoder::Open(const Client& client, const DecoderOptions& options) {
  MLA_RETURN_IF_ERROR(
      CheckRange("connections", options.connections, 1, Completions::kLanes, "the most"));
  MLA_ASSIGN_OR_RETURN(const v1::GetInfoResponse info, client.GetInfo());
  if (info.layers() == 0) return absl::FailedPreconditionError("the server has no layers");
  MLA_ASSIGN_OR_RETURN(const RowShape shape, RowShapeOf(info));
  const auto core = MakeForThisProcess<DecoderCore>(client, options, info, shape);
  MLA_RETURN_IF_ERROR(core->lender->Lend(0, {}).status());  // Fails if it can have no region.
  return Decoder(core);
}

absl::Status Decoder::RenewLeases(const CallOptions& options) const {
  return core_->Run({}, options, [&] {
    MLA_RETURN_IF_ERROR(core_->holdings.NoticeRestart(options));
    return core_->holdings.Renew(options);
  });
}

absl::StatusOr<v1::DecodeResponse> Decoder::Decode(const Batch& batch,
                                                   const CallOptions& options) const {
  MLA_ASSIGN_OR_RETURN(const auto sequences, CheckBatch(*core_, batch));
  DecodeCall call(*core_, batch, DecodeCall::ResultsIn::kResponse, options);
  MLA_RETURN_IF_ERROR(RunDecode(*core_, call, batch, sequences, options));
  return call.TakeResponse();
}

absl::StatusOr<Decoder::Results> Decoder::DecodeInPlace(const Batch& batch,
                                                        const CallOptions& options) const {
  if (!batch.output_to.empty()) {
    return absl::InvalidArgumentError("output_to is set, but DecodeInPlace has its own buffers");
  }
  MLA_ASSIGN_OR_RETURN(const auto sequences, CheckBatch(*core_, batch));
  DecodeCall call(*core_, batch, DecodeCall::ResultsIn::kLoan, options);
  MLA_RETURN_IF_ERROR(RunDecode(*core_, call, batch, sequences, options));
  const auto buffer = [&](DecodeResult result) { return Buffer(call.loan(), call.place(result)); };
  return Results{buffer(kOutputResult), buffer(kLseResult), buffer(kChosenRowsResult),
                 call.Times()};
}

absl::StatusOr<Decoder::Buffer> Decoder::Allocate(size_t bytes, const CallOptions& options) const {
  Lender::Loan loan;
  MLA_RETURN_IF_ERROR(core_->Run({}, options, [&] {
    MLA_ASSIGN_OR_RETURN(loan, core_->lender->LendToCaller(bytes, options));
    return absl::OkStatus();
  }));
  return Buffer(loan, loan->bytes.first(bytes));
}

}  // namespace mla
