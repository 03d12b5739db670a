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
  SOURCES address.cc flags.cc log.cc serve.cc metrics/endpoint.cc metrics/metrics.cc
          service/convert.cc service/rpc_server.cc
  DEPS mla_engine mla_kernels mla_proto absl::cleanup absl::synchronization civetweb::civetweb
       CLI11::CLI11 gRPC::grpc++_reflection nlohmann_json::nlohmann_json prometheus-cpp::core
       spdlog::spdlog)
# Neither is on a call's path, and their headers are slow to optimise.
set_source_files_properties(flags.cc log.cc PROPERTIES COMPILE_OPTIONS -O0)

mla_program(mla-server SOURCES main.cc DEPS mla_server)
