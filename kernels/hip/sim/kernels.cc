// The kernels' source, compiled for the model.
#include "kernels/hip/gfx950/kernels.h"

#include "kernels/hip/sim/machine.h"

namespace mla::gfx950::model {

KernelBody BodyOf(Kernel kernel) {
#define MLA_BODY(name, function, Args, ...) \
  [](const void* args) { function(*static_cast<const Args*>(args)); },
#define MLA_ATTENTION_BODY(name, ...) MLA_BODY(name, Attend<ShapeOf(Kernel::name)>, AttendArgs, )
  static constexpr KernelBody kBodies[] = {MLA_GFX950_ATTENTION_KERNELS(MLA_ATTENTION_BODY)
                                               MLA_GFX950_OTHER_KERNELS(MLA_BODY)};
  return kBodies[static_cast<int>(kernel)];
}

}  // namespace mla::gfx950::model
