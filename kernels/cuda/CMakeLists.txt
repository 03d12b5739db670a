if(MLA_HAVE_NVCC)
  mla_sm90_library(mla_cuda
    SOURCES cuda_device.cc sm90/bundler.cc sm90/cache_kernels.cu sm90/narrow/attention.cu sm90/pinned_copy.cu
            sm90/portable.cu sm90/reduce.cu sm90/stream_read.cu sm90/tensor_map.cc
            sm90/wide/attention.cu sm90/index/lists.cu sm90/index/scores.cu
    DEPS mla_core)
else()
  message(STATUS "Building without the cuda backend")
  mla_library(mla_cuda SOURCES cuda_absent.cc DEPS mla_core)
endif()
