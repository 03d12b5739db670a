# A file whose tools are missing exits with 77.
foreach(name IN ITEMS chart cluster compose monitoring pod rules)
  add_test(NAME Deploy.${name}
           COMMAND sh -c [[test -x "$0" || exit 77; exec "$0" "$@"]]
                   "${PROJECT_SOURCE_DIR}/.venv-test/bin/python" -B -m pytest -q -rs -p no:cacheprovider
                   "${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py")
  set_tests_properties(Deploy.${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 LABELS slow
                       ENVIRONMENT "MLA_TEST_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
endforeach()
