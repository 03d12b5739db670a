mla_test(kernels_test
  SOURCES accuracy_test.cc backend_test.cc bench_test.cc codec_test.cc float16_test.cc
          foreign_rows_test.cc hidden_rows_test.cc index_problem.cc indexer_test.cc
          invariance_test.cc judge_test.cc long_context.cc measure_costs_test.cc plan_test.cc
          problem.cc rounding_test.cc shapes_test.cc
  DEPS mla_bench mla_executor mla_kernels mla_reference
  SLOW */gfx950_sim* */cpu_amx* */cpu_avx512* */cpu_portable_bf16 */cpu_portable_mxfp4)
