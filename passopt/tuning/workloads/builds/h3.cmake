# H3's own CMakeLists.txt makes the shared library, in the folder that a copy of the program takes along.
cmake_minimum_required(VERSION 3.21)
project(program C)
set(BUILD_SHARED_LIBS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/passopt-libraries)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
foreach(extra BUILD_BENCHMARKS BUILD_FUZZERS BUILD_FILTERS BUILD_GENERATORS BUILD_TESTING ENABLE_DOCS ENABLE_FORMAT
        ENABLE_LINTING)
    set(${extra} OFF CACHE BOOL "")
endforeach()
add_subdirectory(project)
add_executable(program drivers/h3.c harness.c)
target_link_libraries(program h3)
