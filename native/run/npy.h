// NumPy's .npy files. It is a command's code, so a failure ends the process with a message.
#pragma once

#include "hostler.h"

_Noreturn void stop(const char* format, ...) __attribute__((format(printf, 1, 2)));
void* allocate(size_t bytes);

// In row-major order, and in the dtype `wanted` if that is another way to hold the same values.
hostler_array read_npy(const char* path, hostler_dtype wanted);
void free_npy(hostler_array* array);

// Writes an array on the device, atomically.
void write_npy(const char* path, const hostler_array* array);
