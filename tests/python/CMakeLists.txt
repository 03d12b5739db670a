set(python "${PROJECT_SOURCE_DIR}/.venv-test/bin/python")

# python_test(NAME LABELS pytest-argument...)
function(python_test name labels)
  add_test(NAME Python.${name}
           COMMAND sh -c [[test -x "$0" || { echo "No $0: run scripts/test"; exit 77; }; "$0" "$@"]]
                   "${python}" -m pytest ${ARGN}
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  # Each compiles the contract into the source tree.
  set_tests_properties(Python.${name} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77
                       RESOURCE_LOCK python_package LABELS "${labels}"
                       ENVIRONMENT "MLA_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
endfunction()

python_test(Client "" client -m "not slow")
python_test(Client.slow slow client -m slow)
python_test(Scenarios slow scenarios)
python_test(Install slow install)
python_test(Models torch models)
