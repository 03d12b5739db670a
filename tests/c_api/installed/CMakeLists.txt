# A user's project: plain C, and nothing but the installed package.
cmake_minimum_required(VERSION 3.25)
project(mean LANGUAGES C)

find_package(mla-kernels 0.1 CONFIG REQUIRED)
add_executable(mean mean.c)
set_target_properties(mean PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(mean PRIVATE -Wall -Wextra -Wpedantic -Werror)
target_link_libraries(mean PRIVATE mla::kernels)
