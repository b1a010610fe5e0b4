#include "checks.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "array.h"
#include "error.h"

enum { MOST_SHOWN = 16 };

static void add_float(const char* element, bool is_single, const Piece* piece) {
  const double x = is_single ? *(const float*)element : *(const double*)element;
  const int precision = (int)piece->precision;
  if (piece->conversion || precision >= 0) {
    const int64_t form = piece->conversion;
    add_to_message(form == 'e' ? "%.*e" : form == 'f' ? "%.*f" : "%.*g", precision, x);
    return;
  }
  char text[32];
  for (int digits = 6; digits <= 17; ++digits) {
    snprintf(text, sizeof text, "%.*g", digits, x);
    if ((is_single ? strtof(text, NULL) : strtod(text, NULL)) == x) break;
  }
  add_to_message("%s", text);
}

static void add_element(hostler_dtype dtype, const char* element, const Piece* piece) {
  if (dtype == HOSTLER_BOOL) {
    add_to_message(*element ? "True" : "False");
  } else if (is_integer(dtype)) {
    const __int128 n = integer_at(dtype, element);
    add_to_message("%s%" PRIu64, n < 0 ? "-" : "", (uint64_t)(n < 0 ? -n : n));
  } else if (dtype == HOSTLER_F32 || dtype == HOSTLER_F64) {
    add_float(element, dtype == HOSTLER_F32, piece);
  } else if (dtype == HOSTLER_C64 || dtype == HOSTLER_C128) {
    add_to_message("(");
    add_float(element, dtype == HOSTLER_C64, piece);
    add_to_message(" + ");
    add_float(element + element_bytes(dtype) / 2, dtype == HOSTLER_C64, piece);
    add_to_message("j)");
  }
}

static hostler_status add_array(const Plugin* plugin, PJRT_Buffer* buffer, Type corner, Type padded,
                                const Piece* piece) {
  char* elements = NULL;
  TRY(copy_to_host(plugin, buffer, corner, padded, &elements));
  const size_t step = element_bytes(corner.dtype), count = bytes_of(corner) / step;
  if (corner.rank) add_to_message("[");
  for (size_t i = 0; i < count && i < MOST_SHOWN; ++i) {
    if (i) add_to_message(" ");
    add_element(corner.dtype, elements + i * step, piece);
  }
  if (corner.rank) add_to_message(count > MOST_SHOWN ? " ...]" : "]");
  free(elements);
  return HOSTLER_OK;
}

// A result of `count` integers. If it is not that, it leaves `numbers` alone.
static hostler_status read_integers(const Plugin* plugin, PJRT_Buffer* buffer, Type type,
                                    size_t count, int64_t* numbers) {
  const size_t step = element_bytes(type.dtype);
  if (!is_integer(type.dtype) || bytes_of(type) != count * step) return HOSTLER_OK;
  char* elements = NULL;
  TRY(copy_to_host(plugin, buffer, type, type, &elements));
  for (size_t i = 0; i < count; ++i) {
    numbers[i] = (int64_t)integer_at(type.dtype, elements + i * step);
  }
  free(elements);
  return HOSTLER_OK;
}

static hostler_status add_piece(const Plugin* plugin, const Type* types,
                                PJRT_Buffer* const* results, const Piece* piece) {
  add_to_message("%s", piece->text);
  if (piece->array < 0) return HOSTLER_OK;
  const Type padded = types[piece->array];
  int64_t shape[HOSTLER_MAX_RANK];
  memcpy(shape, padded.shape, padded.rank * sizeof *shape);
  if (piece->corner >= 0) {
    TRY(read_integers(plugin, results[piece->corner], types[piece->corner], padded.rank, shape));
  }
  const Type corner = {padded.dtype, padded.rank, shape};
  const bool is_inside = is_valid(corner) && fits_in(corner, padded);
  return add_array(plugin, results[piece->array], is_inside ? corner : padded, padded, piece);
}

hostler_status report_checks(const Plugin* plugin, const Program* program, size_t output_count,
                             PJRT_Buffer* const* results) {
  int64_t failed = -1;
  TRY(read_integers(plugin, results[output_count], program->results[output_count], 1, &failed));
  if (failed == 0) return HOSTLER_OK;
  if ((size_t)failed > program->check_count) {
    return fail(HOSTLER_BAD_FOLDER, "the manifest does not list the program's checks");
  }
  const Check* check = &program->checks[failed - 1];
  fail(HOSTLER_CHECK_FAILED, "%s", "");
  for (size_t i = 0; i < check->piece_count; ++i) {
    TRY(add_piece(plugin, program->results, results, &check->pieces[i]));
  }
  return HOSTLER_CHECK_FAILED;
}
