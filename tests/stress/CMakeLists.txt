find_package(ZLIB REQUIRED)

add_executable(mla-stress
  cache_model.cc costly_requests.cc harness.cc index_pool.cc leaks.cc limits.cc link.cc
  long_context.cc main.cc memory.cc model.cc overload.cc random_batches.cc random_caller.cc
  random_decodes.cc random_operations.cc random_pages.cc random_readers.cc random_restarts.cc
  random_sequences.cc restarts.cc rounds.cc row_pool.cc scaling.cc soak.cc starvation.cc witness.cc)
target_link_libraries(mla-stress PRIVATE
  mla_client mla_core mla_reference mla_server_process absl::str_format absl::synchronization
  CLI11::CLI11 Threads::Threads ZLIB::ZLIB)
target_compile_options(mla-stress PRIVATE ${MLA_TEST_OPTIMISATION})
mla_one_unit(mla-stress)
# CLI11 is slow to optimise, and runs once.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0 SKIP_UNITY_BUILD_INCLUSION ON)
mla_link_grpc_statically(mla-stress)
add_dependencies(mla-stress mla-server)

# Quick forms. The defaults are those of the figures in docs/reliability.md.
add_test(NAME Stress.Model COMMAND mla-stress model)
add_test(NAME Stress.Restarts COMMAND mla-stress restarts)
add_test(NAME Stress.Memory
         COMMAND mla-stress memory --callers=4 --connections=2 --volleys=1 --queue-mib=256
                 --receive-mib=512)
add_test(NAME Stress.Soak COMMAND mla-stress soak --minutes=0.25 --ignore-latency)
add_test(NAME Stress.Limits COMMAND mla-stress limits --prompt-seconds=5)
add_test(NAME Stress.Scaling COMMAND mla-stress scaling --sequences=300)
add_test(NAME Stress.Overload
         COMMAND mla-stress overload --seconds=1 --deadline-ms=200 --least-share=0.75
                 --by-device-time)
add_test(NAME Stress.Starvation COMMAND mla-stress starvation --seconds=0.5 --most-ms=200)

set(timed Stress.Limits Stress.Scaling Stress.Overload Stress.Starvation)
set_tests_properties(${timed} PROPERTIES RUN_SERIAL ON)
set_tests_properties(${timed} Stress.Memory Stress.Model Stress.Restarts Stress.Soak
                     PROPERTIES TIMEOUT 600 LABELS slow)
