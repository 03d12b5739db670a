# find_package(mla-client) reads this file from the installed tree.
include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)
find_dependency(OpenSSL)
find_dependency(Protobuf MODULE)
find_dependency(gRPC CONFIG)

include("${CMAKE_CURRENT_LIST_DIR}/mla-client-targets.cmake")
