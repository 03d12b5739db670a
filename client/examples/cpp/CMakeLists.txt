# A project of its own: cmake -S . -B build -DCMAKE_PREFIX_PATH=<where mla-serve is installed>
cmake_minimum_required(VERSION 3.25)
project(mla-client-example LANGUAGES CXX)

find_package(mla-client 0.1 CONFIG REQUIRED)

add_executable(example main.cc)
target_link_libraries(example PRIVATE mla::client)
