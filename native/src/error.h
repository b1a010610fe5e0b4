// Each thread's last failure.
#pragma once

#include "hostler.h"

enum { MESSAGE_BYTES = 2048 };

#define TRY(expression)                         \
  do {                                          \
    const hostler_status tried_ = (expression); \
    if (tried_ != HOSTLER_OK) return tried_;    \
  } while (0)

// Starts a message, and returns `status`.
hostler_status fail(hostler_status status, const char* format, ...)
    __attribute__((format(printf, 2, 3)));
// Adds to the message. What does not fit is cut off.
void add_to_message(const char* format, ...) __attribute__((format(printf, 1, 2)));
hostler_status out_of_memory(void);
