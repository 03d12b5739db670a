// The names of formats and precisions in flags, logs and metrics.
#pragma once

#include <map>
#include <string>

#include "kernels/rows/format.h"

namespace mla {

inline std::map<std::string, KvFormat> KvFormatsByName() {
  return {{"bf16", KvFormat::kBf16}, {"fp8", KvFormat::kFp8}, {"mxfp4", KvFormat::kMxfp4}};
}

inline std::map<std::string, Precision> PrecisionsByName() {
  return {{"default", Precision::kDefault}, {"fp8", Precision::kFp8}, {"mxfp4", Precision::kMxfp4}};
}

constexpr const char* NameOf(KvFormat format) {
  return format == KvFormat::kBf16 ? "bf16" : format == KvFormat::kFp8 ? "fp8" : "mxfp4";
}

}  // namespace mla
