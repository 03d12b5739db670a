mla_library(mla_reference HOT SOURCES reference/judge.cc reference/reference.cc
            DEPS absl::status absl::str_format)

# What the devices share: the interfaces, the number formats and the planner.
mla_library(mla_core HOT SOURCES foreign_rows.cc host_rows.cc plan.cc
            DEPS absl::status absl::statusor absl::strings)
# Lets the conversions vectorise. Neither flag changes a result.
set_source_files_properties(foreign_rows.cc host_rows.cc
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

add_subdirectory(cpu)
add_subdirectory(gfx950)
add_subdirectory(sm90)

mla_library(mla_kernels SOURCES backend.cc open_device.cc self_test.cc staging.cc
            DEPS mla_core mla_cpu mla_gfx950 mla_reference mla_sm90)
mla_one_unit(mla_kernels)

add_subdirectory(c_api)
add_subdirectory(bench)
