# Tests that use this also depend on the target mla-server.
mla_library(mla_server_process SOURCES server_process.cc DEPS absl::status absl::statusor absl::cleanup)
