mla_test(engine_test
  SOURCES batch_test.cc device_fault_test.cc engine_test.cc history_test.cc
          invariant_launches_test.cc lifetime_test.cc long_decode_test.cc owner_test.cc
          page_table_test.cc pieces_test.cc reader_test.cc store_link_test.cc tiers_test.cc
          transfer_test.cc
  DEPS mla_engine mla_kernels mla_reference mla_store)
