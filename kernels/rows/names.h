// The names of formats and precisions in flags, logs and metrics.
#pragma once

#include <map>
#include <string>

#include "kernels/rows/format.h"

namespace mla {

constexpr const char* NameOf(KvFormat format) {
  switch (format) {
    case KvFormat::kBf16:
      return "bf16";
    case KvFormat::kFp8:
      return "fp8";
    case KvFormat::kMxfp4:
      return "mxfp4";
    case KvFormat::kFlashMla:
      return "flashmla";
  }
  __builtin_unreachable();
}

constexpr const char* NameOf(Precision precision) {
  switch (precision) {
    case Precision::kDefault:
      return "default";
    case Precision::kBf16:
      return "bf16";
    case Precision::kFp8:
      return "fp8";
    case Precision::kMxfp4:
      return "mxfp4";
  }
  __builtin_unreachable();
}

inline std::map<std::string, KvFormat> KvFormatsByName() {
  std::map<std::string, KvFormat> formats;
  for (const RowLayout& rows : kRowLayouts) formats[NameOf(rows.format)] = rows.format;
  return formats;
}

inline std::map<std::string, Precision> PrecisionsByName() {
  std::map<std::string, Precision> precisions;
  for (const Precision precision : kPrecisions) precisions[NameOf(precision)] = precision;
  return precisions;
}

inline std::map<std::string, OutputType> OutputTypesByName() {
  return {{"bf16", OutputType::kBf16}, {"f32", OutputType::kF32}};
}

}  // namespace mla
