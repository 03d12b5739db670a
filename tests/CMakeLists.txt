find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

add_subdirectory(support)
add_subdirectory(c_api)
add_subdirectory(cpu)
add_subdirectory(kernels)
add_subdirectory(client)
add_subdirectory(server)
