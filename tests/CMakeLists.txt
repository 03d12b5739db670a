find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Builds what the tests with the label `sanitized` need.
add_custom_target(sanitized_tests)

add_subdirectory(support)
add_subdirectory(c_api)
add_subdirectory(cpu)
add_subdirectory(deploy)
add_subdirectory(fuzz)
if(MLA_HIP)
  add_subdirectory(gfx950)
endif()
add_subdirectory(kernels)
add_subdirectory(client)
add_subdirectory(python)
add_subdirectory(server)
add_subdirectory(stress)
