// The shapes that a cache's rows can have. Flags, requests and the C interface name one by its
// *row width*, which is that of its keys.
#pragma once

#include <cstdlib>
#include <iterator>
#include <optional>
#include <span>
#include <string>

#include "kernels/rows/format.h"

namespace mla {

// DeepSeek-V3's; V4's, which is all value; and Mistral Small 4's. A device says which it has.
inline constexpr RowShape kRowShapes[] = {kDefaultShape, {512, 512}, {320, 256}};

// A width of 0 stands for the default, as in a field that is not set.
constexpr std::optional<RowShape> ShapeOfWidth(int64_t row_width) {
  if (row_width == 0) return kDefaultShape;
  for (const RowShape shape : kRowShapes) {
    if (shape.key_width == row_width) return shape;
  }
  return std::nullopt;
}

// As in "576, 512 or 320".
inline std::string WidthsText(std::span<const RowShape> shapes = kRowShapes) {
  std::string text;
  for (const RowShape& shape : shapes) {
    if (!text.empty()) text += &shape == &shapes.back() ? " or " : ", ";
    text += std::to_string(shape.key_width);
  }
  return text;
}

// Returns `visit.template operator()<kShape>()` for `shape`, which must be one of kRowShapes.
template <size_t kIndex = 0, typename Visit>
constexpr auto WithShape(RowShape shape, const Visit& visit) {
  constexpr RowShape kShape = kRowShapes[kIndex];
  static_assert(kShape.key_width <= kMaxKeyWidth);
  if (shape == kShape) return visit.template operator()<kShape>();
  if constexpr (kIndex + 1 < std::size(kRowShapes)) return WithShape<kIndex + 1>(shape, visit);
  std::abort();
}

}  // namespace mla
