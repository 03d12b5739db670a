# Installs the C++ client as the CMake package mla-client, with the target mla::client.
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/mla-client")
set_target_properties(mla_client PROPERTIES EXPORT_NAME client)
set_target_properties(mla_proto PROPERTIES EXPORT_NAME proto)
install(TARGETS mla_client mla_proto EXPORT mla-client-targets
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT mla-client-targets NAMESPACE mla:: DESTINATION "${package_dir}")

install(DIRECTORY "${PROJECT_SOURCE_DIR}/client/include/" TYPE INCLUDE)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/proto/mla" "${PROJECT_BINARY_DIR}/proto/mla" TYPE INCLUDE
        FILES_MATCHING PATTERN "*.proto" PATTERN "*.h")

write_basic_package_version_file(mla-client-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_LIST_DIR}/mla-client-config.cmake"
              "${CMAKE_CURRENT_BINARY_DIR}/mla-client-config-version.cmake"
        DESTINATION "${package_dir}")
