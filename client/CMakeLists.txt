find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)

# The library is installed, so it keeps our own flags and include root out of its interface.
add_library(mla_client STATIC
  lib/access.cc lib/batch_checks.cc lib/call_limit.cc lib/cargo.cc lib/carrier.cc lib/client.cc
  lib/connection.cc lib/decode_call.cc lib/decode_stream.cc lib/decoder.cc lib/decoder_checks.cc
  lib/decoder_core.cc lib/dialer.cc lib/failures.cc lib/forks.cc lib/holdings.cc lib/lender.cc
  lib/lifetimes.cc lib/local_socket.cc lib/merge.cc lib/pieces.cc lib/poller.cc lib/prefixes.cc
  lib/reasons.cc lib/releases.cc lib/resumption.cc lib/rollbacks.cc lib/shared_region.cc
  lib/tracked_sequence.cc lib/transfers.cc lib/vectors.cc)
add_library(mla::client ALIAS mla_client)
target_compile_features(mla_client PUBLIC cxx_std_20)
target_include_directories(mla_client PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_link_libraries(mla_client
  PUBLIC mla_proto absl::status absl::statusor
  PRIVATE absl::cleanup absl::cord absl::strings OpenSSL::Crypto "$<BUILD_INTERFACE:mla_options>")

mla_library(mla_client_files
  SOURCES cli/npy.cc cli/output_file.cc cli/safetensors.cc cli/stored_tensor.cc cli/tensor_file.cc
  DEPS absl::cleanup absl::status absl::statusor absl::strings nlohmann_json::nlohmann_json)
mla_library(mla_client_flags SOURCES cli/flags.cc DEPS mla_client CLI11::CLI11)
target_compile_options(mla_client_flags PRIVATE -O0)  # CLI11 is slow to optimise, and runs once.
mla_program(mla-client
  SOURCES cli/admin.cc cli/bench.cc cli/bench_batch.cc cli/bench_caller.cc cli/bench_decoder.cc
          cli/bench_index.cc cli/decode.cc cli/interrupt.cc cli/main.cc cli/random_vectors.cc
          cli/report.cc cli/result_files.cc cli/save.cc cli/sequences.cc
  DEPS mla_client mla_client_files mla_client_flags mla_reference absl::str_format
       absl::synchronization nlohmann_json::nlohmann_json Threads::Threads)
mla_link_grpc_statically(mla-client)
foreach(target mla_client mla_client_files mla-client)
  mla_one_unit(${target})
endforeach()

# The tests build the example against the installed package. This target is for editors and lint.
add_executable(mla_client_example EXCLUDE_FROM_ALL examples/cpp/main.cc)
target_link_libraries(mla_client_example PRIVATE mla_client mla_options)
