add_test(NAME Proto.LintsAndBreaksNothing COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/contract_test.sh")
set_tests_properties(Proto.LintsAndBreaksNothing PROPERTIES SKIP_RETURN_CODE 77)
