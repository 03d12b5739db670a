foreach(part IN ITEMS c cpp python)
  add_test(NAME Released.${part}
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/released_test.sh" ${part} "${PROJECT_BINARY_DIR}")
  set_tests_properties(Released.${part} PROPERTIES TIMEOUT 1200 SKIP_RETURN_CODE 77 LABELS slow)
endforeach()
