# find_package(mla-client) reads this file from the installed tree.
include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)
find_dependency(OpenSSL)
# Protobuf 22 and later must be found by their own CMake package. Debian's has none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_dependency(Protobuf MODULE)
endif()
find_dependency(gRPC CONFIG)

include("${CMAKE_CURRENT_LIST_DIR}/mla-client-targets.cmake")
