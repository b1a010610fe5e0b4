// Arrays on the device. One may lie in a larger buffer, whose other elements hold anything.
#pragma once

#include "plugin.h"

struct hostler_buffer {
  const Plugin* plugin;
  PJRT_Buffer* held;
  Type type, padded;
  int64_t shapes[];
};

Type type_of(const hostler_array* array);

// Its buffer is yet to be given `held`.
hostler_status new_array(const Plugin* plugin, Type type, Type padded, hostler_array* array);

// A new buffer of the type `padded`, with the elements of an array from the host or the device.
hostler_status copy_to_device(const Plugin* plugin, const hostler_array* array, Type padded,
                              PJRT_Buffer** buffer);

// A buffer that may go on reading `data`, until the event `unused`.
hostler_status share_with_device(const Plugin* plugin, Type type, const void* data,
                                 PJRT_Buffer** buffer, PJRT_Event** unused);

// The elements in that corner of a buffer of the type `padded`. Free them.
hostler_status copy_to_host(const Plugin* plugin, PJRT_Buffer* buffer, Type corner, Type padded,
                            char** elements);

// Fails unless it is a whole array that the plugin can take. `name` is for the message.
hostler_status check_array(const Plugin* plugin, const hostler_array* array, const char* name);
