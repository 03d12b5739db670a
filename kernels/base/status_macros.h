// Early returns for absl::Status and absl::StatusOr.
#pragma once

#include <utility>

#include "absl/status/status.h"

#define MLA_RETURN_IF_ERROR(expression)                                              \
  do {                                                                               \
    if (absl::Status mla_status = (expression); !mla_status.ok()) return mla_status; \
  } while (false)

#define MLA_JOIN_TOKENS(a, b) a##b
#define MLA_JOIN(a, b) MLA_JOIN_TOKENS(a, b)

// `target` may be a declaration, so it cannot be put in parentheses.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define MLA_ASSIGN_OR_RETURN(target, expression)                                            \
  auto MLA_JOIN(mla_result, __LINE__) = (expression);                                       \
  if (!MLA_JOIN(mla_result, __LINE__).ok()) return MLA_JOIN(mla_result, __LINE__).status(); \
  target = *std::move(MLA_JOIN(mla_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
