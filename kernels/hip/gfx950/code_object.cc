#include "kernels/hip/gfx950/code_object.h"

asm(R"(
  .pushsection .rodata
  .balign 4096
  .globl mla_gfx950_code_begin, mla_gfx950_code_end
  .hidden mla_gfx950_code_begin, mla_gfx950_code_end
mla_gfx950_code_begin:
  .incbin ")" MLA_GFX950_CODE_OBJECT R"("
mla_gfx950_code_end:
  .popsection
)");

extern "C" const uint8_t mla_gfx950_code_begin[];
extern "C" const uint8_t mla_gfx950_code_end[];

namespace mla::gfx950 {

std::span<const uint8_t> CodeObject() { return {mla_gfx950_code_begin, mla_gfx950_code_end}; }

}  // namespace mla::gfx950
