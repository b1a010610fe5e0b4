// Calls into a plugin's table of functions.
#pragma once

#include <pjrt_c_api.h>

#include "hostler.h"

// Declares the arguments of `PJRT_<function>`, with these fields.
#define ARGUMENTS(function, name, ...) \
  PJRT_##function##_Args name = {.struct_size = PJRT_##function##_Args_STRUCT_SIZE, __VA_ARGS__}

// Calls `PJRT_<function>`. If it fails, the message is "cannot <doing>", and the plugin's own.
#define CALL(api, function, arguments, doing) \
  status_of((api), (api)->PJRT_##function(&(arguments)), (doing))

// Frees the error. With no `doing` it leaves the thread's message alone.
hostler_status status_of(const PJRT_Api* api, PJRT_Error* error, const char* doing);

// Each of these also takes NULL.
hostler_status await_event(const PJRT_Api* api, PJRT_Event* event, const char* doing);
void destroy_event(const PJRT_Api* api, PJRT_Event* event);
void destroy_buffer(const PJRT_Api* api, PJRT_Buffer* buffer);
void destroy_executable(const PJRT_Api* api, PJRT_LoadedExecutable* executable);
