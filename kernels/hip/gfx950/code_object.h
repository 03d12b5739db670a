// The gfx950 code object, which the build embeds.
#pragma once

#include <cstdint>
#include <span>

namespace mla::gfx950 {

std::span<const uint8_t> CodeObject();

}  // namespace mla::gfx950
