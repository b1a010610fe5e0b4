#include "types.h"

#include <inttypes.h>
#include <string.h>

#include "error.h"

static const int64_t MAX_ELEMENTS = INT64_C(1) << 48;

static const struct {
  const char* name;
  size_t bytes;
  PJRT_Buffer_Type code;
} DTYPES[] = {
    [HOSTLER_BOOL] = {"bool", 1, PJRT_Buffer_Type_PRED},
    [HOSTLER_I8] = {"i8", 1, PJRT_Buffer_Type_S8},
    [HOSTLER_I16] = {"i16", 2, PJRT_Buffer_Type_S16},
    [HOSTLER_I32] = {"i32", 4, PJRT_Buffer_Type_S32},
    [HOSTLER_I64] = {"i64", 8, PJRT_Buffer_Type_S64},
    [HOSTLER_U8] = {"u8", 1, PJRT_Buffer_Type_U8},
    [HOSTLER_U16] = {"u16", 2, PJRT_Buffer_Type_U16},
    [HOSTLER_U32] = {"u32", 4, PJRT_Buffer_Type_U32},
    [HOSTLER_U64] = {"u64", 8, PJRT_Buffer_Type_U64},
    [HOSTLER_F16] = {"f16", 2, PJRT_Buffer_Type_F16},
    [HOSTLER_BF16] = {"bf16", 2, PJRT_Buffer_Type_BF16},
    [HOSTLER_F32] = {"f32", 4, PJRT_Buffer_Type_F32},
    [HOSTLER_F64] = {"f64", 8, PJRT_Buffer_Type_F64},
    [HOSTLER_C64] = {"c64", 8, PJRT_Buffer_Type_C64},
    [HOSTLER_C128] = {"c128", 16, PJRT_Buffer_Type_C128},
    [HOSTLER_F8E3M4] = {"f8e3m4", 1, PJRT_Buffer_Type_F8E3M4},
    [HOSTLER_F8E4M3] = {"f8e4m3", 1, PJRT_Buffer_Type_F8E4M3},
    [HOSTLER_F8E4M3FN] = {"f8e4m3fn", 1, PJRT_Buffer_Type_F8E4M3FN},
    [HOSTLER_F8E4M3FNUZ] = {"f8e4m3fnuz", 1, PJRT_Buffer_Type_F8E4M3FNUZ},
    [HOSTLER_F8E5M2] = {"f8e5m2", 1, PJRT_Buffer_Type_F8E5M2},
    [HOSTLER_F8E5M2FNUZ] = {"f8e5m2fnuz", 1, PJRT_Buffer_Type_F8E5M2FNUZ},
};

static bool is_dtype(hostler_dtype dtype) {
  return dtype != HOSTLER_NONE && (size_t)dtype < sizeof DTYPES / sizeof *DTYPES;
}

bool is_valid(Type type) {
  if (!is_dtype(type.dtype) || type.rank > HOSTLER_MAX_RANK) return false;
  if (type.rank && !type.shape) return false;
  int64_t room = MAX_ELEMENTS;
  for (size_t axis = 0; axis < type.rank; ++axis) {
    if (type.shape[axis] < 0 || type.shape[axis] > room) return false;
    if (type.shape[axis]) room /= type.shape[axis];
  }
  return true;
}

bool fits_in(Type small, Type large) {
  if (small.dtype != large.dtype || small.rank != large.rank) return false;
  for (size_t axis = 0; axis < small.rank; ++axis) {
    if (small.shape[axis] > large.shape[axis]) return false;
  }
  return true;
}

bool same_shape(Type a, Type b) { return fits_in(a, b) && fits_in(b, a); }

size_t element_bytes(hostler_dtype dtype) { return DTYPES[dtype].bytes; }

PJRT_Buffer_Type pjrt_type(hostler_dtype dtype) { return DTYPES[dtype].code; }

size_t bytes_of(Type type) {
  size_t bytes = element_bytes(type.dtype);
  for (size_t axis = 0; axis < type.rank; ++axis) bytes *= (size_t)type.shape[axis];
  return bytes;
}

void add_type_to_message(Type type) {
  add_to_message("%s[", is_dtype(type.dtype) ? DTYPES[type.dtype].name : "?");
  for (size_t axis = 0; type.shape && axis < type.rank && axis < HOSTLER_MAX_RANK; ++axis) {
    add_to_message("%s%" PRId64, axis ? "," : "", type.shape[axis]);
  }
  add_to_message("]");
}

static Type row_of(Type type) { return (Type){type.dtype, type.rank - 1, type.shape + 1}; }

void copy_corner(Type from, const char* source, Type to, char* destination) {
  const size_t has = bytes_of(from), takes = bytes_of(to);
  if (!has || !takes) return;
  if (!from.rank || same_shape(row_of(from), row_of(to))) {
    memcpy(destination, source, has < takes ? has : takes);
    return;
  }
  const size_t source_step = bytes_of(row_of(from)), step = bytes_of(row_of(to));
  for (size_t row = 0; row < (size_t)from.shape[0] && row < (size_t)to.shape[0]; ++row) {
    copy_corner(row_of(from), source + row * source_step, row_of(to), destination + row * step);
  }
}

bool is_integer(hostler_dtype dtype) { return dtype >= HOSTLER_BOOL && dtype <= HOSTLER_U64; }

__int128 integer_at(hostler_dtype dtype, const void* element) {
  uint64_t bits = 0;
  memcpy(&bits, element, element_bytes(dtype));
  const __int128 sign = (__int128)1 << (8 * element_bytes(dtype) - 1);
  return dtype >= HOSTLER_I8 && dtype <= HOSTLER_I64 ? (bits ^ sign) - sign : bits;
}
