# The runner as a user's project takes it in, with the C programs of the tests and the examples.
cmake_minimum_required(VERSION 3.21)
project(hostler_tests LANGUAGES C)

set(HOSTLER_WERROR ON CACHE BOOL "")
set(CMAKE_BUILD_TYPE RelWithDebInfo)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
add_subdirectory(../../native native)
