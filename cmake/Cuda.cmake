# Sets MLA_HAVE_NVCC, if the cuda backend is wanted and can be built.
include(CheckLanguage)
if(MLA_CUDA)
  check_language(CUDA)
endif()
if(NOT MLA_CUDA OR NOT CMAKE_CUDA_COMPILER)
  return()
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(WARNING "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.4")
  return()
endif()
set(MLA_HAVE_NVCC TRUE)

# CMake learnt this flag in 3.25.2, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)

# mla_sm90_library(name SOURCES ... DEPS ...): an mla_library with kernels for sm90.
function(mla_sm90_library name)
  mla_library(${name} ${ARGN})
  # The static runtime loads the driver on first use, so the binaries start without one.
  target_link_libraries(${name} PRIVATE CUDA::cudart_static)
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")
endfunction()
