mla_library(mla_bench SOURCES measure.cc shape.cc workload.cc DEPS mla_core mla_reference)
mla_program(mla-bench SOURCES main.cc DEPS mla_bench mla_kernels absl::str_format CLI11::CLI11)
