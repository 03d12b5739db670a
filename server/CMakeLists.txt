find_package(prometheus-cpp CONFIG REQUIRED)
find_package(civetweb CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

# Free of gRPC, protobuf and Prometheus, so that it can run under ThreadSanitizer.
mla_library(mla_engine
  SOURCES engine/cache.cc engine/cache_layout.cc engine/engine.cc engine/engine_thread.cc
          engine/extent_allocator.cc engine/page_table.cc engine/sequence.cc
  DEPS absl::flat_hash_map absl::flat_hash_set absl::status absl::statusor absl::strings
       Threads::Threads)

mla_library(mla_server
  SOURCES address.cc flags.cc log.cc metrics/endpoint.cc metrics/metrics.cc
  DEPS mla_engine mla_kernels mla_proto absl::cleanup absl::inlined_vector absl::synchronization
       civetweb::civetweb CLI11::CLI11 gRPC::grpc++_reflection nlohmann_json::nlohmann_json
       prometheus-cpp::core spdlog::spdlog)
# Each group is one unit, so that protobuf's and gRPC's headers are parsed as seldom as can be.
set(with_protobuf memory/buffer_pool.cc memory/mapping.cc memory/regions.cc serve.cc
                  service/call_tensors.cc service/convert.cc service/region_socket.cc)
set(with_grpc service/completion_loop.cc service/health.cc service/rpc_server.cc
              service/stream_call.cc service/wire.cc)
target_sources(mla_server PRIVATE ${with_protobuf} ${with_grpc})
set_target_properties(mla_server PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${with_protobuf} PROPERTIES UNITY_GROUP protobuf)
set_source_files_properties(${with_grpc} PROPERTIES UNITY_GROUP grpc)
# Neither is on a call's path, and their headers are slow to optimise.
set_source_files_properties(flags.cc log.cc PROPERTIES COMPILE_OPTIONS -O0)

mla_program(mla-server SOURCES main.cc DEPS mla_server)
mla_link_grpc_statically(mla-server)
