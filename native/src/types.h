// Dtypes and shapes, and row-major arrays in host memory.
#pragma once

#include <pjrt_c_api.h>

#include "hostler.h"

typedef struct {
  hostler_dtype dtype;
  size_t rank;
  const int64_t* shape;
} Type;

// Whether the dtype exists, and the shape is within hostler's limits. The rest assume that.
bool is_valid(Type type);
bool same_shape(Type a, Type b);
// Whether they have one dtype and rank, and no axis of `small` is the longer.
bool fits_in(Type small, Type large);
size_t element_bytes(hostler_dtype dtype);
size_t bytes_of(Type type);
PJRT_Buffer_Type pjrt_type(hostler_dtype dtype);
// As in "f32[3,4]". It takes any type whose shape can be read.
void add_type_to_message(Type type);

// Copies the elements that both arrays have, which pads or trims. One fits in the other.
void copy_corner(Type from, const char* source, Type to, char* destination);

bool is_integer(hostler_dtype dtype);
// Of a bool or an integer.
__int128 integer_at(hostler_dtype dtype, const void* element);
