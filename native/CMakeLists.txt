cmake_minimum_required(VERSION 3.21)
project(hostler VERSION 0.1.0 LANGUAGES C)

option(HOSTLER_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(HOSTLER_WERROR "Treat warnings as errors" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()

# PJRT's header and the plugins come in Python packages. Python only says where those are, and is
# not needed if the three paths are given.
find_program(HOSTLER_PYTHON NAMES python3 python)
execute_process(
  COMMAND ${HOSTLER_PYTHON} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE packages ERROR_QUIET)
find_path(PJRT_INCLUDE_DIR pjrt_c_api.h
  HINTS ${packages} PATH_SUFFIXES xla_plugins/xla_cpu_pjrt/include xla/pjrt/c)
find_file(HOSTLER_CPU_PLUGIN xla_cpu_pjrt.so
  HINTS ${packages} PATH_SUFFIXES xla_plugins/xla_cpu_pjrt)
find_file(HOSTLER_GPU_PLUGIN xla_cuda_plugin.so
  HINTS ${packages} PATH_SUFFIXES jax_plugins/xla_cuda13 jax_plugins/xla_cuda12)
if(NOT PJRT_INCLUDE_DIR)
  message(FATAL_ERROR "pjrt_c_api.h is not found: pip install xla-cpu-pjrt, or set PJRT_INCLUDE_DIR")
endif()
find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${HOSTLER_WERROR}>:-Werror>)
if(HOSTLER_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB sources CONFIGURE_DEPENDS src/*.c)
add_library(hostler SHARED ${sources})
target_include_directories(hostler PUBLIC include)
target_include_directories(hostler SYSTEM PRIVATE ${PJRT_INCLUDE_DIR})
target_link_libraries(hostler PRIVATE Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})
set_target_properties(hostler PROPERTIES SOVERSION 1 PUBLIC_HEADER include/hostler.h)
foreach(plugin HOSTLER_CPU_PLUGIN HOSTLER_GPU_PLUGIN)
  message(STATUS "${plugin}: ${${plugin}}")
  target_compile_definitions(hostler PRIVATE "${plugin}=\"$<$<BOOL:${${plugin}}>:${${plugin}}>\"")
endforeach()

include(GNUInstallDirs)
add_executable(hostler-run run/main.c run/npy.c)
target_link_libraries(hostler-run PRIVATE hostler)
set_target_properties(hostler-run PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
install(TARGETS hostler hostler-run)
