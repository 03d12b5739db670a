# The wire contract, as generated C++. Debian's protobuf has no CMake package, hence module mode.
find_package(Protobuf MODULE REQUIRED GLOBAL)
find_package(gRPC CONFIG REQUIRED GLOBAL)

set(stem "${CMAKE_CURRENT_BINARY_DIR}/mla/v1/decode")
add_custom_command(
  OUTPUT "${stem}.pb.h" "${stem}.pb.cc" "${stem}.grpc.pb.h" "${stem}.grpc.pb.cc"
  COMMAND protobuf::protoc "--proto_path=${CMAKE_CURRENT_SOURCE_DIR}"
          "--cpp_out=${CMAKE_CURRENT_BINARY_DIR}" "--grpc_out=${CMAKE_CURRENT_BINARY_DIR}"
          "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" mla/v1/decode.proto
  DEPENDS mla/v1/decode.proto
  COMMENT "Generating the gRPC stubs"
  VERBATIM)

add_library(mla_proto STATIC "${stem}.pb.cc" "${stem}.grpc.pb.cc")
target_include_directories(mla_proto SYSTEM PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>")
target_link_libraries(mla_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
