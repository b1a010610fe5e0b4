#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[MESSAGE_BYTES];

const char* hostler_error(void) { return message; }

hostler_status fail(hostler_status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

void add_to_message(const char* format, ...) {
  const size_t used = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
}

hostler_status out_of_memory(void) { return fail(HOSTLER_OUT_OF_MEMORY, "out of memory"); }
