cmake_minimum_required(VERSION 3.25)
project(mla-serve VERSION 0.1.0 LANGUAGES C CXX)

option(MLA_BUILD_TESTS "Build the tests" ON)
option(MLA_CUDA "Build the cuda backend if nvcc is found" ON)
option(MLA_HIP "Build the hip and gfx950-sim backends" ON)
option(MLA_STATIC_GRPC "Link gRPC into mla-server and mla-client, if its archives are found" ON)
option(MLA_WERROR "Treat compiler warnings as errors" OFF)
set(MLA_SANITIZE "" CACHE STRING "What to give to -fsanitize: see scripts/sanitize")

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Conventions)
include(Cuda)

find_package(Threads REQUIRED)
if(SKBUILD)
  include(Wheel)
  return()
endif()
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)

add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(server)
add_subdirectory(client)

include(InstallClient)

if(MLA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
