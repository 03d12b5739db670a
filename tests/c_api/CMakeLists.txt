mla_test(c_api_test SOURCES arguments_test.cc run_test.cc DEPS mla_c_api mla_reference)

add_test(NAME InstalledLibrary COMMAND "${CMAKE_COMMAND}"
  "-DBUILD=${PROJECT_BINARY_DIR}" "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed"
  "-DGENERATOR=${CMAKE_GENERATOR}" "-DNM=${CMAKE_NM}" "-DC_FLAGS=${CMAKE_C_FLAGS}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_test.cmake")

add_test(NAME LibraryTorchExample COMMAND python3
  "${PROJECT_SOURCE_DIR}/kernels/c_api/example/torch_decode.py" "$<TARGET_FILE:mla_shared>")
set_tests_properties(LibraryTorchExample PROPERTIES
  SKIP_REGULAR_EXPRESSION "No module named 'torch'")
