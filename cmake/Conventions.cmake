# Compiler settings and the helpers that declare our targets.
include(GNUInstallDirs)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

set(MLA_TEST_OPTIMISATION -O1)
if(MLA_SANITIZE)
  # All but the kernels take far longer to optimise than their tests do to run.
  set(MLA_SANITIZED_OPTIMISATION -O0 CACHE STRING "For all but the kernels")
  set(CMAKE_CXX_FLAGS_RELEASE "${MLA_SANITIZED_OPTIMISATION} -g1 -DNDEBUG")
  set(MLA_TEST_OPTIMISATION "")
  add_compile_options(-fsanitize=${MLA_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${MLA_SANITIZE})
endif()

add_library(mla_options INTERFACE)
target_include_directories(mla_options INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_definitions(mla_options INTERFACE MLA_VERSION="${PROJECT_VERSION}")
target_compile_options(mla_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wthread-safety>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${MLA_WERROR}>>:-Werror>")

# mla_one_unit(target [source...]): compiles all but the named sources as one unit, so that their
# headers are parsed once by the compiler and once by clang-tidy. File-local names must differ.
function(mla_one_unit target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(ARGN)
    set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
endfunction()

# mla_library(name [HOT] SOURCES ... DEPS ...): a static library, internal to the project. A HOT one
# has inner loops, and is optimised under a sanitizer too.
function(mla_library name)
  cmake_parse_arguments(ARG "HOT" "" "SOURCES;DEPS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  if(ARG_HOT AND MLA_SANITIZE)
    target_compile_options(${name} PRIVATE -O1)
  endif()
  target_link_libraries(${name} PUBLIC mla_options ${ARG_DEPS})
endfunction()

# mla_program(name SOURCES ... DEPS ...): an installed command.
function(mla_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE mla_options ${ARG_DEPS})
  install(TARGETS ${name})
endfunction()

# mla_link_grpc_statically(name): saves a fifth of a small call's time, which otherwise goes on
# calls between shared libraries and on their thread-local variables.
function(mla_link_grpc_statically name)
  if(MLA_STATIC_GRPC)
    set_target_properties(${name} PROPERTIES
                          CXX_LINKER_LAUNCHER "${PROJECT_SOURCE_DIR}/cmake/link-statically")
  endif()
endfunction()

# mla_test_shards(name program count filter label [VARIABLE=value...]): CTest runs the program's
# cases that match a GoogleTest filter in `count` processes. Each leaves a report for
# scripts/lib/count_tests.py.
function(mla_test_shards name program count filter label)
  math(EXPR last "${count} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}.${shard} COMMAND ${program} "--gtest_filter=${filter}"
             "--gtest_output=xml:${PROJECT_BINARY_DIR}/test-reports/${name}.${shard}.xml")
    set_tests_properties(${name}.${shard} PROPERTIES TIMEOUT 1200 LABELS "${label}"
                         ENVIRONMENT "GTEST_TOTAL_SHARDS=${count};GTEST_SHARD_INDEX=${shard};${ARGN}")
  endforeach()
endfunction()

# mla_test(name SOURCES ... DEPS ... [SLOW pattern...]): a GoogleTest program. The cases that match
# a SLOW pattern get the label "slow", which `scripts/test --quick` leaves out.
function(mla_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS;SLOW" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE mla_options ${ARG_DEPS} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE ${MLA_TEST_OPTIMISATION})
  mla_one_unit(${name})
  list(JOIN ARG_SLOW : slow)
  if(MLA_SANITIZE)
    # These builds have no GPU backend.
    mla_test_shards(${name} ${name} 4 "-*/cuda*:*/hip*:*/gfx950_sim*:*SelfTest*:*Simulat*" sanitized)
    add_dependencies(sanitized_tests ${name})
  elseif(slow)
    mla_test_shards(${name} ${name} 2 "-${slow}" "")
    mla_test_shards(${name}.slow ${name} 3 "${slow}" slow)
  else()
    mla_test_shards(${name} ${name} 2 "*" "")
  endif()
endfunction()
