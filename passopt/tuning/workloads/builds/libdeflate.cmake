# libdeflate's own CMakeLists.txt makes the static library.
cmake_minimum_required(VERSION 3.21)
project(program C)
set(LIBDEFLATE_BUILD_SHARED_LIB OFF CACHE BOOL "")
set(LIBDEFLATE_BUILD_GZIP OFF CACHE BOOL "")
add_subdirectory(project)
add_executable(program drivers/libdeflate.c harness.c)
target_link_libraries(program libdeflate_static)
