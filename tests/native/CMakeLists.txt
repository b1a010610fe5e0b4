# The runner as a user's project takes it in, with the C programs of the tests and the examples.
cmake_minimum_required(VERSION 3.21)
project(hostler_tests LANGUAGES C)

set(HOSTLER_WERROR ON CACHE BOOL "")
set(CMAKE_BUILD_TYPE RelWithDebInfo)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
add_subdirectory(../../native native)

# They get the library's warnings and sanitizers.
foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS LINK_OPTIONS)
  get_directory_property(value DIRECTORY ../../native ${property})
  set_directory_properties(PROPERTIES ${property} "${value}")
endforeach()
add_subdirectory(../../benchmarks/native benchmark)
add_executable(decode ../../examples/decode.c)
target_link_libraries(decode hostler)
add_library(old_plugin MODULE old_plugin.c)
target_include_directories(old_plugin SYSTEM PRIVATE ${PJRT_INCLUDE_DIR})

if(HOSTLER_SANITIZE)
  find_package(Threads REQUIRED)
  find_package(ZLIB REQUIRED)
  foreach(program scenarios mutate)
    add_executable(${program} ${program}.c)
    target_link_libraries(${program} hostler Threads::Threads ZLIB::ZLIB)
  endforeach()
endif()
