mla_test(c_api_test
         SOURCES arguments_test.cc choice_test.cc deal_test.cc run_test.cc step_test.cc write_test.cc
         DEPS mla_c_api mla_reference SLOW */gfx950_sim*)

# InstalledLibrary builds this program as a user would; this target shows it to clang-tidy.
add_library(mla_mean OBJECT EXCLUDE_FROM_ALL installed/mean.c)
target_include_directories(mla_mean PRIVATE "${PROJECT_SOURCE_DIR}/kernels/c_api/include")

add_test(NAME InstalledLibrary COMMAND "${CMAKE_COMMAND}"
  "-DBUILD=${PROJECT_BINARY_DIR}" "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed"
  "-DGENERATOR=${CMAKE_GENERATOR}" "-DNM=${CMAKE_NM}" "-DC_FLAGS=${CMAKE_C_FLAGS}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_test.cmake")

# Over the library in build/lib. scripts/check-wheel runs the same tests on an installed wheel.
add_test(NAME KernelsPackage
  COMMAND sh -c [[test -x "$0" || { echo "No $0: run scripts/test"; exit 77; }; "$0" -m pytest "$1"]]
          "${PROJECT_SOURCE_DIR}/.venv-test/bin/python" "${CMAKE_CURRENT_SOURCE_DIR}/package")
set(package_environment "PYTHONPATH=${PROJECT_SOURCE_DIR}/kernels/python/src"
                        "MLA_KERNELS_LIBRARY=$<TARGET_FILE:mla_shared>")
set_tests_properties(KernelsPackage PROPERTIES LABELS torch SKIP_RETURN_CODE 77
                     ENVIRONMENT "${package_environment}")
