set(sources direct.cc files.cc main.cc requests.cc wire.cc)
if(MLA_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_executable(mla-fuzz ${sources})
  target_link_options(mla-fuzz PRIVATE -fsanitize=fuzzer)
  add_dependencies(sanitized_tests mla-fuzz)
  # The kernels are left out: their loops would give the fuzzer nothing to steer by.
  foreach(target mla-fuzz mla_client_files mla_client_flags mla_engine mla_server)
    target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
  foreach(target direct flags npy requests shared wire)
    add_test(NAME Fuzz.${target}
             COMMAND mla-fuzz --target=${target} -seed=1 -runs=500 -max_len=512 -len_control=0
                     "-dict=${CMAKE_CURRENT_SOURCE_DIR}/words.dict")
    set_tests_properties(Fuzz.${target} PROPERTIES LABELS sanitized)
  endforeach()
else()
  add_library(mla-fuzz OBJECT EXCLUDE_FROM_ALL ${sources})  # For editors and lint.
endif()
target_link_libraries(mla-fuzz PRIVATE mla_client_files mla_client_flags mla_server)
mla_one_unit(mla-fuzz)
