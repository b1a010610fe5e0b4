// Integer arithmetic on a call's sizes, shapes and scalars.
#pragma once

#include "hostler.h"

// Operators and their operands, in prefix order.
typedef struct {
  size_t count;
  const int64_t* words;
} Formula;

// What a formula may read of one call.

typedef struct {
  size_t size_count, input_count;
  const int64_t* sizes;
  const hostler_array* inputs;
  // How reading a scalar from the device has failed, if it has.
  hostler_status status;
} Scope;

// Returns false if the formula is malformed, or its value is no integer of 64 bits.
bool evaluate(Formula formula, Scope* scope, int64_t* value);
