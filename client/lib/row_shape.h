// The shape of a server's rows.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/rows/shapes.h"
#include "mla/v1/decode.pb.h"

namespace mla {

inline absl::StatusOr<RowShape> RowShapeOf(const v1::GetInfoResponse& info) {
  if (const std::optional<RowShape> shape = ShapeOfWidth(info.row_width())) return *shape;
  return absl::FailedPreconditionError(absl::StrCat("the server's row_width is ", info.row_width(),
                                                    ", and this client knows only ", WidthsText()));
}

}  // namespace mla
