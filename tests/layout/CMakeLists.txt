add_test(NAME Layout.IncludesRunOneWay COMMAND python3 "${CMAKE_CURRENT_SOURCE_DIR}/includes_test.py")
