if(MLA_HAVE_NVCC)
  mla_sm90_library(mla_sm90_probes SOURCES probes.cu DEPS mla_cuda)
  mla_test(sm90_test SOURCES invariant_plans_test.cc primitives_test.cc
           DEPS mla_kernels mla_sm90_probes)
else()
  add_test(NAME sm90_test COMMAND sh -c "echo 'There is no nvcc'; exit 77")
  set_tests_properties(sm90_test PROPERTIES SKIP_RETURN_CODE 77)
endif()
