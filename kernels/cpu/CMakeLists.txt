set(kernel_sets portable.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernel_sets avx2.cc avx512.cc avx512_bf16.cc amx.cc)
endif()

# No -m flags: each kernel set names its own instructions, for the reason given in target.h.
mla_library(mla_cpu HOT
  SOURCES cpu_device.cc dispatch.cc merge.cc thread_pool.cc ${kernel_sets}
  DEPS mla_core absl::function_ref Threads::Threads)
mla_one_unit(mla_cpu ${kernel_sets})
set_source_files_properties(${kernel_sets} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
# GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
set_property(SOURCE avx512.cc avx512_bf16.cc amx.cc APPEND PROPERTY COMPILE_OPTIONS
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
