#include "holdings.h"

#include <unordered_set>

#include "connection.h"
#include "kernels/base/status_macros.h"

namespace mla {

void Holdings::Add(const Claim& claim) {
  const MutexLock lock(mutex_);
  claims_.insert(claim);
}

void Holdings::Remove(const Claim& claim) {
  const MutexLock lock(mutex_);
  claims_.erase(claim);
}

std::vector<Holdings::Claim> Holdings::Held() {
  const MutexLock lock(mutex_);
  std::vector<Claim> held;
  for (const Claim& claim : claims_) {
    if (claim->fate == SequenceClaim::Fate::kHeld) held.push_back(claim);
  }
  return held;
}

absl::Status Holdings::Renew(const CallOptions& options) {
  std::vector<std::string> ids;
  for (const Claim& claim : Held()) ids.push_back(claim->id);
  return client_.RenewLeases(ids, options);
}

void Holdings::RenewIfDue(const std::stop_token& stop) {
  const ClientConnection& connection = ClientConnection::Of(client_);
  if (connection.renewal_interval().count() == 0) return;
  {
    const MutexLock lock(mutex_);
    const Clock::time_point now = Clock::now();
    if (now - renewed_at_ < connection.renewal_interval()) return;
    renewed_at_ = now;
  }
  Renew({.timeout = connection.connect_timeout, .stop = stop}).IgnoreError();
}

absl::Status Holdings::NoticeRestart(const CallOptions& options) {
  MLA_ASSIGN_OR_RETURN(const v1::GetInfoResponse info, client_.GetInfo(options));
  {
    const MutexLock lock(mutex_);
    if (info.instance_id() == instance_id_) return absl::OkStatus();
  }
  // Some may have been created since the restart, so the server is asked which it has. A sequence
  // that is added during the listing might not appear in it, and is left alone.
  const std::vector<Claim> held = Held();
  std::unordered_set<std::string> listed;
  v1::ListSequencesRequest request;
  do {
    MLA_ASSIGN_OR_RETURN(const auto page, client_.ListSequences(request, options));
    for (const v1::SequenceSummary& found : page.sequences()) listed.insert(found.sequence_id());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  for (const Claim& claim : held) {
    if (!listed.contains(claim->id)) claim->End(SequenceClaim::Fate::kLost);
    if (client_.Supports(v1::FEATURE_STORE)) claim->needs_resume = true;
  }
  const MutexLock lock(mutex_);
  instance_id_ = info.instance_id();
  return absl::OkStatus();
}

}  // namespace mla
