if(SKBUILD)
  return()
endif()

mla_library(mla_bench SOURCES measure.cc shape.cc workload.cc DEPS mla_core mla_reference)
mla_one_unit(mla_bench)
mla_program(mla-bench SOURCES main.cc DEPS mla_bench mla_kernels absl::str_format CLI11::CLI11)
target_compile_options(mla-bench PRIVATE -O0)  # CLI11 is slow to optimise, and times nothing.
