find_package(ZLIB REQUIRED)

add_executable(mla-stress
  cache_model.cc costly_requests.cc harness.cc limits.cc link.cc long_context.cc main.cc memory.cc
  model.cc overload.cc random_caller.cc random_operations.cc random_sequences.cc row_pool.cc
  scaling.cc soak.cc starvation.cc witness.cc)
target_link_libraries(mla-stress PRIVATE
  mla_client mla_core mla_reference mla_server_process absl::str_format absl::synchronization
  CLI11::CLI11 Threads::Threads ZLIB::ZLIB)
target_compile_options(mla-stress PRIVATE -O1)
set_target_properties(mla-stress PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# CLI11 is slow to optimise, and runs once.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0 SKIP_UNITY_BUILD_INCLUSION ON)
mla_link_grpc_statically(mla-stress)

add_test(NAME Stress.Model COMMAND mla-stress model)
