add_executable(mla-gated-server gated_server.cc)
target_link_libraries(mla-gated-server PRIVATE mla_server)

mla_test(poller_test SOURCES completion_loop_test.cc DEPS mla_completion_loop)

mla_test(server_test
  SOURCES access_test.cc answers_test.cc batch_calls_test.cc batching_test.cc contract_test.cc
          direct_stream_test.cc drafts_test.cc fault_test.cc indexer_test.cc invariance_test.cc
          limits_test.cc page_keys_test.cc process_test.cc readers_test.cc reasons_test.cc
          sequences_test.cc shared_memory_test.cc sparse_test.cc store_test.cc stream_test.cc
          surroundings_test.cc wire_test.cc
  DEPS mla_reference mla_server mla_server_process
  SLOW Large.* At/GatedFault.* Gated.SigtermExitsInTenSeconds* MemoryLimit.*)
target_compile_definitions(server_test PRIVATE
  "MLA_STORE_SAMPLES=\"${CMAKE_CURRENT_SOURCE_DIR}/stored\"")
add_dependencies(server_test mla-server mla-gated-server)

# The same tests through the gfx950 kernels, but for those that the model would take minutes over
# and those that have nothing to do with the device.
if(MLA_HIP)
  mla_test_shards(ServerOnGfx950Sim server_test 2
    "-Large.*:SelfTested.*:Access.*:Surroundings.*:MemoryLimit.*:Variables.*:At/GatedFault.*"
    slow MLA_TEST_BACKEND=gfx950-sim)
endif()
