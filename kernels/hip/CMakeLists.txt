# The MI355X backend: the code object, the host code that loads it, and the model.

if(NOT MLA_HIP)
  mla_library(mla_hip SOURCES hip_absent.cc DEPS mla_core)
  return()
endif()

include(Hip)
if(NOT MLA_GFX950_CLANG OR NOT MLA_HIP_INCLUDE_DIR)
  message(FATAL_ERROR "The hip backend needs HIP's headers and a clang for gfx950: either ROCm 7, "
                      "or the packages libamdhip64-dev, hipcc, clang-22, lld-22 and llvm-22.")
endif()
set(Boost_USE_STATIC_LIBS ON)  # Only its two context switches, which are position-independent.
find_package(Boost REQUIRED COMPONENTS context)

# A wide kernel needs nearly all 512 registers. These options keep each quad of sums whole and in one
# place, let matrix instructions use either half of the registers, and keep constants out of them.
# None changes a result, but a compiler that lacks one may spill.
set(register_options -fno-slp-vectorize)
foreach(option amdgpu-codegenprepare-break-large-phis=0 amdgpu-mfma-vgpr-form disable-machine-licm
               grow-region-complexity-budget=0
               greedy-regclass-priority-trumps-globalness)
  execute_process(COMMAND "${MLA_GFX950_CLANG}" -x c -fsyntax-only /dev/null -mllvm -${option}
                  RESULT_VARIABLE refused OUTPUT_QUIET ERROR_QUIET)
  if(refused)
    message(WARNING "${MLA_GFX950_CLANG} lacks -${option}: the wide gfx950 kernels may be slow")
  else()
    list(APPEND register_options -mllvm -${option})
  endif()
endforeach()

set(code_object "${PROJECT_BINARY_DIR}/mla_gfx950.hsaco")
# clang writes no dependency file for a device-only build.
file(GLOB device_sources CONFIGURE_DEPENDS gfx950/*.h gfx950/*.hip ../args.h ../index_args.h
     ../rows/codec.h ../rows/foreign_rows.h ../rows/format.h ../portable/*.h)
# No contraction: a fused score * factor - maximum is not 0 at the maximum, and can overflow.
add_custom_command(
  OUTPUT "${code_object}"
  COMMAND "${MLA_GFX950_CLANG}" -x hip -std=c++20 -O3 -Wall -ffp-contract=off
          ${register_options}
          --offload-arch=gfx950 --offload-device-only --no-gpu-bundle-output -nogpuinc -nogpulib
          -I "${PROJECT_SOURCE_DIR}"
          "${CMAKE_CURRENT_SOURCE_DIR}/gfx950/kernels.hip" -o "${code_object}"
  DEPENDS ${device_sources}
  COMMENT "Compiling the gfx950 kernels"
  VERBATIM)

mla_library(mla_hip
  SOURCES open.cc hip_api.cc hip_device.cc gfx950/code_object.cc gfx950/gfx950_device.cc
          sim/instructions.cc sim/kernels.cc sim/lds.cc sim/machine.cc sim/memory.cc
          sim/runtime.cc sim/workgroup.cc "${code_object}"
  DEPS mla_core absl::str_format ${CMAKE_DL_LIBS})
mla_one_unit(mla_hip gfx950/code_object.cc sim/kernels.cc)
target_link_libraries(mla_hip PRIVATE Boost::context)
target_include_directories(mla_hip SYSTEM PUBLIC "${MLA_HIP_INCLUDE_DIR}")
target_compile_definitions(mla_hip PUBLIC __HIP_PLATFORM_AMD__ __HIP_DISABLE_CPP_FUNCTIONS__)
target_compile_options(mla_hip PRIVATE -ffp-contract=off)
set_source_files_properties(gfx950/code_object.cc PROPERTIES
  OBJECT_DEPENDS "${code_object}"
  COMPILE_DEFINITIONS "MLA_GFX950_CODE_OBJECT=\"${code_object}\"")
