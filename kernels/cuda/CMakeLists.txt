include(CheckLanguage)
if(MLA_CUDA)
  check_language(CUDA)
endif()

if(MLA_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
    message(WARNING "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.4")
  else()
    set(have_nvcc TRUE)
  endif()
endif()

if(NOT have_nvcc)
  message(STATUS "Building without the cuda backend")
  mla_library(mla_cuda SOURCES cuda_absent.cc DEPS mla_core)
  return()
endif()

# CMake learnt this flag in 3.25.2, and Debian 12 has 3.25.1.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

# The static runtime loads the driver on first use, so the binaries start without one.
find_package(CUDAToolkit REQUIRED)
mla_library(mla_cuda
  SOURCES cuda_device.cc sm90/cache_kernels.cu sm90/narrow/attention.cu sm90/pinned_copy.cu
          sm90/reduce.cu sm90/stream_read.cu sm90/wide/attention.cu
  DEPS mla_core)
target_link_libraries(mla_cuda PRIVATE CUDA::cudart_static)
set_target_properties(mla_cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
target_compile_options(mla_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")
