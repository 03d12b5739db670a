// From the flags to a store.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "server/flags.h"
#include "server/store/store.h"

namespace mla {

// Each gives nothing without --store-dir. Errors name the flag.
absl::StatusOr<std::optional<OpenedStore>> OpenStore(const Flags& flags);
std::unique_ptr<Store> MakeStore(std::optional<OpenedStore> opened, const Flags& flags,
                                 const BackendOptions& layout,
                                 std::function<void(const absl::Status&)> on_fault);

}  // namespace mla
