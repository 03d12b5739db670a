set(cpu "${PROJECT_SOURCE_DIR}/kernels/cpu")
mla_library(mla_cpu_emulated HOT
  SOURCES "${cpu}/avx512.cc" "${cpu}/avx512_bf16.cc" "${cpu}/amx.cc" DEPS mla_cpu)
target_include_directories(mla_cpu_emulated PRIVATE emulated)
target_compile_definitions(mla_cpu_emulated PRIVATE MLA_EMULATE_INTRINSICS
  kAvx512=kEmulatedAvx512 kAvx512Bf16=kEmulatedAvx512Bf16 kAmx=kEmulatedAmx)
target_compile_options(mla_cpu_emulated PRIVATE -Wno-psabi)

mla_test(cpu_test
  SOURCES attend_test.cc foreign_test.cc host_test.cc ../kernels/index_problem.cc
          ../kernels/long_context.cc ../kernels/problem.cc
  DEPS mla_cpu_emulated mla_reference
         SLOW */emulated_*)

add_test(NAME Scripts.Bench
         COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/bench_script_test.sh" "${PROJECT_BINARY_DIR}")
set_tests_properties(Scripts.Bench PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 LABELS slow)
