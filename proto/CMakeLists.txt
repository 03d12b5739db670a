# The wire contract, as generated C++.
include(Grpc)

add_library(mla_proto STATIC)
mla_generate(mla_proto "${CMAKE_CURRENT_SOURCE_DIR}" mla/v1/decode.proto SERVICE)
mla_generate(mla_proto "${CMAKE_CURRENT_SOURCE_DIR}" mla/rpc/status.proto)
target_link_libraries(mla_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
