# The build that pip runs for kernels/python: libmla_kernels alone, with Abseil inside it.
include(FetchContent)
set(ABSL_PROPAGATE_CXX_STD ON)
FetchContent_Declare(abseil SYSTEM
  URL https://github.com/abseil/abseil-cpp/releases/download/20240722.0/abseil-cpp-20240722.0.tar.gz
  URL_HASH SHA256=f50e5ac311a81382da7fa75b97310e4b9006474f9560ac46f54a9967f07d4ae3
  DOWNLOAD_EXTRACT_TIMESTAMP ON)
FetchContent_MakeAvailable(abseil)

if(NOT MLA_HAVE_NVCC)
  message(WARNING "Leaving out the cuda backend, which needs MLA_CUDA and nvcc 12.4 or later")
endif()
if(MLA_HIP)
  include(Hip)
  if(MLA_GFX950_CLANG)
    execute_process(COMMAND "${MLA_GFX950_CLANG}" --target=amdgcn-amd-amdhsa --print-supported-cpus
                    OUTPUT_VARIABLE gpus ERROR_VARIABLE gpus)
  endif()
  set(Boost_USE_STATIC_LIBS ON)  # The first search decides, and the wheel must stand alone.
  find_package(Boost QUIET COMPONENTS context)
endif()
if(NOT (MLA_HIP AND gpus MATCHES gfx950 AND MLA_HIP_INCLUDE_DIR AND Boost_FOUND))
  message(WARNING "Leaving out the hip backend, which needs MLA_HIP, HIP's headers, "
                  "a clang for gfx950 and Boost.Context")
  set(MLA_HIP OFF)
endif()

add_subdirectory(kernels)
# Under its plain name, because a wheel has no symbolic links.
install(PROGRAMS "$<TARGET_FILE:mla_shared>" DESTINATION mla_kernels RENAME libmla_kernels.so
        COMPONENT wheel)
install(FILES "${abseil_SOURCE_DIR}/LICENSE" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/abseil"
        COMPONENT wheel)
