# Objects, so that the tests can link them too and reach the device behind a handle.
add_library(mla_c_api OBJECT arguments.cc checks.cc choice.cc layer.cc mla_kernels.cc
            resident_plan.cc step.cc step_self_test.cc tensors.cc test_once.cc write_rows.cc)
target_link_libraries(mla_c_api PUBLIC mla_kernels)
mla_one_unit(mla_c_api)
# Lets the compiler inline the many small checks of each call, which exports.map hides anyway.
target_compile_options(mla_c_api PRIVATE -fno-semantic-interposition)

# libmla_kernels. Abseil stays shared, because Debian's static one is not position-independent.
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
add_library(mla_shared SHARED)
target_link_libraries(mla_shared PRIVATE mla_c_api)
target_link_options(mla_shared PRIVATE "LINKER:--version-script=${exports}" "LINKER:--as-needed")
set_target_properties(mla_shared PROPERTIES
  OUTPUT_NAME mla_kernels EXPORT_NAME kernels SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib" LINK_DEPENDS "${exports}"
  PUBLIC_HEADER include/mla_kernels.h)

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/mla-kernels")
write_basic_package_version_file(mla-kernels-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS mla_shared EXPORT mla-kernels-config COMPONENT mla-kernels
        PUBLIC_HEADER COMPONENT mla-kernels INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT mla-kernels-config NAMESPACE mla:: DESTINATION "${package_dir}"
        COMPONENT mla-kernels)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/mla-kernels-config-version.cmake"
        DESTINATION "${package_dir}" COMPONENT mla-kernels)
