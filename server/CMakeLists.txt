find_package(prometheus-cpp CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET GLOBAL libmicrohttpd)
find_package(spdlog CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(ZLIB REQUIRED)
find_package(SQLite3 REQUIRED)
find_path(MLA_XXHASH_DIR xxhash.h REQUIRED)

mla_library(mla_executor
  SOURCES executor/backend.cc executor/backend_options.cc executor/chunk_marks.cc
          executor/host_tier.cc executor/launcher.cc executor/pools.cc executor/staging.cc
          executor/staging_items.cc executor/tensor_view.cc
  DEPS mla_core absl::cord)
mla_one_unit(mla_executor)

# Free of gRPC, protobuf and Prometheus, so that it can run under ThreadSanitizer.
mla_library(mla_engine
  SOURCES base/extent_allocator.cc cache/cache.cc cache/cache_keys.cc cache/cache_layout.cc
          cache/cache_rows.cc cache/cache_sequences.cc cache/cache_store.cc cache/cache_tiers.cc
          cache/cost_model.cc cache/directory.cc cache/page_keys.cc cache/page_pool.cc
          cache/page_pool_keys.cc cache/page_table.cc cache/pages.cc cache/pages_store.cc
          cache/sequence.cc cache/step_builder.cc engine/backlog.cc engine/batcher.cc
          engine/call_order.cc engine/engine.cc engine/engine_thread.cc engine/pace.cc
  DEPS mla_executor absl::btree absl::flat_hash_map absl::flat_hash_set absl::inlined_vector
       absl::status absl::statusor absl::str_format absl::strings Threads::Threads)
mla_one_unit(mla_engine)

mla_library(mla_store
  SOURCES store/catalog.cc store/folder.cc store/ledger.cc store/loader.cc store/records.cc
          store/saver.cc store/store.cc
  DEPS mla_engine SQLite::SQLite3)
target_include_directories(mla_store SYSTEM PRIVATE "${MLA_XXHASH_DIR}")
target_compile_definitions(mla_store PRIVATE XXH_INLINE_ALL)
mla_one_unit(mla_store)

# Free of gRPC too, for the same reason.
mla_library(mla_completion_loop SOURCES grpc/completion_loop.cc
            DEPS absl::core_headers Threads::Threads)

find_path(MLA_GRPC_PROTO_DIR grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto REQUIRED)
add_library(mla_health_proto STATIC)
mla_generate(mla_health_proto "${MLA_GRPC_PROTO_DIR}" grpc/health/v1/health.proto)
target_link_libraries(mla_health_proto PUBLIC protobuf::libprotobuf)

mla_library(mla_server
  SOURCES flags.cc log.cc
  DEPS mla_completion_loop mla_engine mla_health_proto mla_kernels mla_proto mla_store absl::cleanup
       absl::inlined_vector absl::synchronization $<TARGET_NAME_IF_EXISTS:absl::log_initialize>
       CLI11::CLI11 gRPC::grpc++_reflection nlohmann_json::nlohmann_json OpenSSL::SSL
       PkgConfig::microhttpd prometheus-cpp::core spdlog::spdlog ZLIB::ZLIB)
# Each group is one unit, so that protobuf's and gRPC's headers are parsed as seldom as can be.
set(plain metrics/endpoint.cc metrics/metrics.cc net/access.cc net/address.cc net/socket.cc
          start_backend.cc start_store.cc)
set(with_protobuf memory/buffer_pool.cc memory/call_memory.cc memory/mapping.cc memory/regions.cc
                  net/region_socket.cc serve.cc service/call_tensors.cc service/convert.cc
                  service/convert_decode.cc service/convert_index.cc service/convert_keys.cc
                  service/convert_rows.cc service/convert_sequences.cc service/convert_store.cc
                  service/input_tensors.cc supervisor.cc)
set(with_grpc grpc/acceptor.cc grpc/direct_streams.cc grpc/entrance.cc grpc/health.cc
              grpc/inflate.cc grpc/libraries.cc grpc/probe_server.cc grpc/refusal.cc
              grpc/rich_status.cc grpc/rpc_server.cc grpc/stream_call.cc grpc/wire.cc)
set_target_properties(mla_server PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(group plain with_protobuf with_grpc)
  target_sources(mla_server PRIVATE ${${group}})
  set_source_files_properties(${${group}} PROPERTIES UNITY_GROUP ${group})
endforeach()
# Neither is on a call's path, and their headers are slow to optimise.
set_source_files_properties(flags.cc log.cc PROPERTIES COMPILE_OPTIONS -O0)

mla_program(mla-server SOURCES main.cc DEPS mla_server)
mla_link_grpc_statically(mla-server)
