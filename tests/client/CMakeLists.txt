function(mla_has_numpy result python)
  execute_process(COMMAND "${python}" -c "import numpy" RESULT_VARIABLE status ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_program(MLA_PYTHON python3 HINTS /usr/bin VALIDATOR mla_has_numpy)
set(python "${MLA_PYTHON}")
if(NOT python)
  message(WARNING "No python3 has numpy, so the client's tests will fail until one does")
  set(python python3)
endif()

mla_test(client_test
         SOURCES access_test.cc batches_test.cc buffers_test.cc call_limit_test.cc command_test.cc
                 decoder_test.cc drafts_test.cc faults_test.cc files_test.cc history_test.cc
                 indexer_test.cc library_test.cc ownership_test.cc pieces_test.cc prefixes_test.cc
                 process_test.cc restarts_test.cc save_test.cc transport_test.cc widths_test.cc
                 workspace.cc
         DEPS mla_client mla_client_files mla_reference mla_server_process
         SLOW *ClientHistory* *AThousandInterrupts* CommandTest.Decodes* TransportTest.Bench*)
target_compile_definitions(client_test PRIVATE MLA_PYTHON="${python}"
  MLA_TEST_VENV_PYTHON="${PROJECT_SOURCE_DIR}/.venv-test/bin/python")
add_dependencies(client_test mla-client mla-server)

# Apart from the library, which needs gRPC, so that it can run under TSan.
mla_test(client_poller_test SOURCES poller_test.cc "${PROJECT_SOURCE_DIR}/client/lib/poller.cc")

# The C++ side of the fault scenarios that tests/python runs against both clients.
add_executable(mla-fault-driver fault_driver.cc)
target_link_libraries(mla-fault-driver PRIVATE mla_client mla_options absl::strings)
target_compile_options(mla-fault-driver PRIVATE -O0)

set(here "${CMAKE_CURRENT_SOURCE_DIR}")
add_test(NAME Examples.Python
         COMMAND "${python}" -B "${here}/examples_test.py" "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_test(NAME Scripts.InstallOnlyWhatIsMissing COMMAND "${here}/setup_test.sh")
add_test(NAME Scripts.BenchTransport
         COMMAND "${PROJECT_SOURCE_DIR}/scripts/bench-transport" --quick --backend=cpu
                 "--bin=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
add_test(NAME Packaging.Install
         COMMAND "${here}/install_test.sh" install "${PROJECT_BINARY_DIR}" "${python}")
add_test(NAME Packaging.Bundle
         COMMAND "${here}/install_test.sh" bundle "${PROJECT_BINARY_DIR}" "${python}")
set_tests_properties(Examples.Python Scripts.BenchTransport Packaging.Install Packaging.Bundle
                     PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
set_tests_properties(Scripts.BenchTransport Packaging.Install Packaging.Bundle PROPERTIES LABELS slow)
