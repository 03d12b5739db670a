# Finds gRPC and protobuf, and generates code with them.

# Protobuf 22 and later need the dependencies that only their own CMake package names. Debian's
# protobuf has no such package.
find_package(Protobuf CONFIG QUIET GLOBAL)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED GLOBAL)
endif()
find_package(gRPC CONFIG REQUIRED GLOBAL)

# mla_generate(target root file [SERVICE]): adds the messages of root/file to a target, and with
# SERVICE its gRPC stubs too.
function(mla_generate target root file)
  cmake_parse_arguments(ARG "SERVICE" "" "" ${ARGN})
  set(out "${CMAKE_CURRENT_BINARY_DIR}")
  string(REGEX REPLACE "[.]proto$" "" stem "${out}/${file}")
  set(outputs "${stem}.pb.h" "${stem}.pb.cc")
  set(options "--cpp_out=${out}")
  if(ARG_SERVICE)
    list(APPEND outputs "${stem}.grpc.pb.h" "${stem}.grpc.pb.cc")
    list(APPEND options "--grpc_out=${out}"
                        "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
  endif()
  add_custom_command(OUTPUT ${outputs}
                     COMMAND protobuf::protoc "--proto_path=${root}" ${options} "${file}"
                     DEPENDS "${root}/${file}"
                     COMMENT "Generating code from ${file}"
                     VERBATIM)
  target_sources(${target} PRIVATE ${outputs})
  target_include_directories(${target} SYSTEM PUBLIC "$<BUILD_INTERFACE:${out}>")
endfunction()
