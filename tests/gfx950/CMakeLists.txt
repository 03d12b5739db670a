find_package(nlohmann_json CONFIG REQUIRED)

# The code object as text, by the tools that came with its compiler.
foreach(tool objdump readelf)
  execute_process(COMMAND "${MLA_GFX950_CLANG}" -print-prog-name=llvm-${tool}
                  OUTPUT_VARIABLE ${tool} OUTPUT_STRIP_TRAILING_WHITESPACE)
endforeach()
set(stem "${PROJECT_BINARY_DIR}/mla_gfx950")
add_custom_command(
  OUTPUT "${stem}.s" "${stem}.notes"
  COMMAND "${objdump}" -d "${stem}.hsaco" > "${stem}.s"
  COMMAND "${readelf}" --notes "${stem}.hsaco" > "${stem}.notes"
  DEPENDS mla_hip
  COMMENT "Disassembling the gfx950 kernels"
  VERBATIM)

mla_test(gfx950_test
  SOURCES code_object_test.cc fallback_test.cc hip_test.cc indexer_test.cc model_test.cc
          mutation_test.cc primitives_test.cc report_test.cc timing_test.cc
          ../kernels/index_problem.cc ../kernels/long_context.cc ../kernels/problem.cc
          interpreter/arithmetic.cc interpreter/interpreter.cc interpreter/listing.cc
          interpreter/timing.cc "${stem}.notes"
  DEPS mla_kernels mla_reference nlohmann_json::nlohmann_json
  SLOW Compiled.*)
target_compile_options(gfx950_test PRIVATE -ffp-contract=off)
target_compile_definitions(gfx950_test PRIVATE MLA_CODE_OBJECT_STEM="${stem}"
                           MLA_VECTORS_DIR="${CMAKE_CURRENT_SOURCE_DIR}/vectors")

add_test(NAME FirstDayScript COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/first_day_test.sh")
