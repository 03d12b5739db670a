set(python "${PROJECT_SOURCE_DIR}/.venv-test/bin/python")
foreach(suite IN ITEMS Client Models Install)
  string(TOLOWER "${suite}" folder)
  add_test(NAME Python.${suite}
           COMMAND sh -c [[test -x "$0" || { echo "No $0: run scripts/test"; exit 77; }; "$0" "$@"]]
                   "${python}" -m pytest "${folder}"
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  # Each compiles the contract into the source tree.
  set_tests_properties(Python.${suite} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77
                       RESOURCE_LOCK python_package
                       ENVIRONMENT "MLA_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
endforeach()
