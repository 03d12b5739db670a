// The tensors that a decode gives back, so that one loop can serve them all.
#pragma once

#include <array>
#include <cstddef>

#include "mla/v1/decode.pb.h"

namespace mla {

enum DecodeResult : size_t { kOutputResult, kLseResult, kChosenRowsResult, kDecodeResults };

template <typename Value>
using ByResult = std::array<Value, kDecodeResults>;

inline const v1::Tensor& ResultIn(const v1::DecodeResponse& response, size_t result) {
  return *ByResult<const v1::Tensor*>{&response.output(), &response.lse(),
                                      &response.chosen_rows()}[result];
}

// These two add the field to the message.
inline v1::Tensor& MutableResultIn(v1::DecodeResponse& response, size_t result) {
  if (result == kOutputResult) return *response.mutable_output();
  return result == kLseResult ? *response.mutable_lse() : *response.mutable_chosen_rows();
}

inline v1::RegionSpan& DestinationIn(v1::DecodeRequest& request, size_t result) {
  if (result == kOutputResult) return *request.mutable_output_to();
  return result == kLseResult ? *request.mutable_lse_to()
                              : *request.mutable_index()->mutable_rows_to();
}

}  // namespace mla
