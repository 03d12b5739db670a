// From a layout that is known at run time to code that was built for it.
#pragma once

#include <cstdlib>
#include <iterator>

#include "kernels/rows/format.h"

namespace mla {

// Returns `visit.template operator()<kRows>()` for the entry of kRowLayouts that has the widths and
// the format of `layout`. There must be one.
template <size_t kIndex = 0, typename Visit>
constexpr auto WithLayout(const RowLayout& layout, const Visit& visit) {
  constexpr RowLayout kRows = kRowLayouts[kIndex];
  if (layout.SameRows(kRows)) return visit.template operator()<kRows>();
  if constexpr (kIndex + 1 < std::size(kRowLayouts)) return WithLayout<kIndex + 1>(layout, visit);
  std::abort();
}

}  // namespace mla
