// What a server's metrics say of its pages, and the checks that none has leaked.
#pragma once

#include <map>
#include <string>

#include "tests/stress/random_caller.h"

namespace mla::stress {

using Metrics = std::map<std::string, double>;

// Every series, as of one moment.
Metrics ScrapeAll(const Server& server);
// The name of a series of mla_resting_pages.
std::string Resting(const char* kind, const char* tier);
void AddTierCounts(const Server& server, Tally& tally);

// Published pages that no sequence holds must give way, to the last one, and so none has leaked.
void CheckFreePagesCanBeTaken(const Server& server, const CacheShape& shape, Tally& tally);
// For a server with no sequence. `empty` is from when it was new.
void CheckNothingIsHeld(const Server& server, const Metrics& empty);

}  // namespace mla::stress
