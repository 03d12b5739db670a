// What mla-client prints: lines for people, or one JSON object.
#pragma once

#include <string>

#include "client/cli/bench.h"

namespace mla::cli {

enum class ReportStyle { kText, kJson };

std::string InfoReport(const v1::GetInfoResponse& info, ReportStyle style);
std::string DrainReport(bool draining, uint32_t sequences);
std::string SaveReport(const v1::SaveCacheResponse& save, ReportStyle style);
// The sequences are those of `client`'s server.
std::string ListReport(const Client& client, const std::vector<v1::SequenceSummary>& sequences,
                       ReportStyle style);
std::string BenchReport(const BenchOptions& options, const BenchResult& result, ReportStyle style);

}  // namespace mla::cli
