mla_library(mla_reference HOT SOURCES rows/index_reference.cc rows/judge.cc rows/reference.cc
            DEPS absl::status absl::str_format)

# What the devices share: the interfaces, the number formats and the planner.
mla_library(mla_core HOT
            SOURCES base/host_limits.cc plan/plan.cc rows/foreign_rows.cc rows/host_rows.cc
            DEPS absl::status absl::statusor absl::strings)
# Lets the conversions vectorise. Neither flag changes a result.
set_source_files_properties(rows/foreign_rows.cc rows/host_rows.cc
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(hip)

mla_library(mla_kernels SOURCES measure_costs.cc open_device.cc self_test.cc
            DEPS mla_core mla_cpu mla_cuda mla_hip mla_reference)
mla_one_unit(mla_kernels)

add_subdirectory(c_api)
add_subdirectory(bench)
