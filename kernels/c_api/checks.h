// Checks for the C interface's arguments. Each error names the field, the value and the bound.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/c_api/include/mla_kernels.h"
#include "kernels/device.h"
#include "kernels/rows/format.h"

namespace mla::c_api {

static_assert(MLA_KV_BF16 == static_cast<int>(KvFormat::kBf16) &&
              MLA_KV_FP8 == static_cast<int>(KvFormat::kFp8) &&
              MLA_KV_MXFP4 == static_cast<int>(KvFormat::kMxfp4) &&
              MLA_KV_FLASHMLA == static_cast<int>(KvFormat::kFlashMla));
static_assert(MLA_KV_F16 == static_cast<int>(ForeignCache::kF16));
static_assert(MLA_PRECISION_FP8 == static_cast<int>(Precision::kFp8) &&
              MLA_PRECISION_MXFP4 == static_cast<int>(Precision::kMxfp4) &&
              MLA_PRECISION_BF16 == static_cast<int>(Precision::kBf16));
static_assert(MLA_OUTPUT_BF16 == static_cast<int>(OutputType::kBf16) &&
              MLA_OUTPUT_F32 == static_cast<int>(OutputType::kF32));

inline constexpr int64_t kMaxInt32 = std::numeric_limits<int32_t>::max();
inline constexpr int64_t kMaxItemTokens = 8192;
// These keep the kernels' 32-bit offsets into the queries, and their row counters, from wrapping.
inline constexpr int64_t kMaxQueries = 1 << 20;
inline constexpr int64_t kMaxItemRows = 1 << 30;
inline constexpr int64_t kMaxPageBytes = int64_t{1} << 32;  // Times any page number, this fits.

// A field, or an element of one.
struct Name {
  const char* field;
  int64_t index = -1;
};

template <typename Value, typename... Text>
absl::Status Refuse(Name name, const Value& value, const Text&... expected) {
  const std::string subscript = name.index < 0 ? "" : absl::StrCat("[", name.index, "]");
  return absl::InvalidArgumentError(
      absl::StrCat(name.field, subscript, " is ", value, ", expected ", expected...));
}

absl::Status CheckRange(Name name, int64_t value, int64_t low, int64_t high,
                        const char* reason = "");
absl::Status CheckStride(const char* name, int64_t bytes, int64_t low, int64_t high, int multiple);
absl::Status CheckNotNull(const char* name, const void* pointer);
absl::Status CheckNull(const char* name, const void* pointer, const char* reason);
absl::Status CheckPointer(const char* name, const void* pointer, int alignment,
                          bool required = true);
absl::Status CheckWorkspace(const void* workspace, size_t bytes, size_t needed);
absl::Status CheckFormat(int64_t kv_format, RowShape shape);
absl::Status CheckQueries(int64_t items, int64_t query_tokens, int64_t heads, int64_t max_heads);
absl::Status CheckTables(const mla_step_tables& tables, bool needs_lengths);
// The shape of a row_width, if the device has kernels for it.
absl::StatusOr<RowShape> ParseShape(int64_t row_width);

// The sizes at first release, which stay valid for ever. No struct may have padding: an old caller
// could have left anything in it, for a later field to find.
constexpr size_t FirstSize(const mla_device_options*) { return 32; }
constexpr size_t FirstSize(const mla_plan_options*) { return 40; }
constexpr size_t FirstSize(const mla_batch*) { return 48; }
constexpr size_t FirstSize(const mla_run_args*) { return 104; }
constexpr size_t FirstSize(const mla_step*) { return 88; }
constexpr size_t FirstSize(const mla_step_tables*) { return 40; }
constexpr size_t FirstSize(const mla_write_args*) { return 144; }
constexpr size_t FirstSize(const mla_choose_args*) { return 184; }

// Takes a struct from an older or a newer header than ours.
template <typename Struct>
absl::StatusOr<Struct> Read(const char* name, const Struct* from) {
  constexpr size_t kMaxStructBytes = 4096;
  MLA_RETURN_IF_ERROR(CheckNotNull(name, from));
  const size_t size = from->struct_size;
  if (size < FirstSize(from) || size > kMaxStructBytes) {
    return Refuse({"struct_size"}, size, "sizeof(*", name, "), ", sizeof(Struct),
                  " in this version");
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  for (size_t i = sizeof(Struct); i < size; ++i) {
    if (bytes[i] == 0) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        name, " sets a field at byte ", i, ", which version " MLA_VERSION " does not have"));
  }
  Struct result = {};
  std::memcpy(&result, from, std::min(size, sizeof(Struct)));
  return result;
}

}  // namespace mla::c_api
