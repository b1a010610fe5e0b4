#include "npy.h"

#include <errno.h>
#include <inttypes.h>
#include <regex.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_HEADER_BYTES = 1 << 16, ALIGNMENT = 64 };
static const char MAGIC[6] = "\x93NUMPY";

// NumPy's letter for each kind. It saves the dtypes that it lacks as V, raw bytes.
static char kind_of(hostler_dtype dtype) {
  return dtype == HOSTLER_BOOL   ? 'b'
         : dtype <= HOSTLER_I64  ? 'i'
         : dtype <= HOSTLER_U64  ? 'u'
         : dtype == HOSTLER_BF16 ? 'V'
         : dtype <= HOSTLER_F64  ? 'f'
         : dtype <= HOSTLER_C128 ? 'c'
                                 : 'V';
}

static size_t width_of(hostler_dtype dtype) {
  return hostler_bytes(&(hostler_array){.dtype = dtype});
}

void stop(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("hostler-run: ", stderr);
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
  exit(1);
}

void* allocate(size_t bytes) {
  void* room = calloc(bytes + 1, 1);
  if (!room) stop("out of memory");
  return room;
}

static _Noreturn void refuse(const char* path) {
  stop("cannot read %s: it is truncated, or is not a .npy file of numbers", path);
}

// What follows a key in the header's dict, which must match `pattern`.
static const char* value_of(const char* path, const char* header, const char* key,
                            const char* pattern) {
  char whole[128];
  regex_t compiled;
  regmatch_t found[2];
  snprintf(whole, sizeof whole, "['\"]%s['\"] *: *(%s)", key, pattern);
  if (regcomp(&compiled, whole, REG_EXTENDED) || regexec(&compiled, header, 2, found, 0)) {
    refuse(path);
  }
  regfree(&compiled);
  return header + found[1].rm_so;
}

static char* read_header(const char* path, FILE* file) {
  unsigned char start[8];
  uint32_t size = 0;
  if (!fread(start, sizeof start, 1, file) || memcmp(start, MAGIC, sizeof MAGIC) || start[6] > 3 ||
      !fread(&size, start[6] == 1 ? 2 : 4, 1, file) || size > MAX_HEADER_BYTES) {
    refuse(path);
  }
  char* header = allocate(size);
  if (!fread(header, size, 1, file)) refuse(path);
  return header;
}

static hostler_dtype dtype_for(char kind, size_t width, hostler_dtype wanted) {
  // NumPy calls one float8 "f1".
  if (kind == 'V' || (kind == 'f' && width == 1)) {
    return kind_of(wanted) == 'V' && width_of(wanted) == width ? wanted : HOSTLER_NONE;
  }
  hostler_dtype dtype = HOSTLER_C128;
  while (dtype && (kind_of(dtype) != kind || width_of(dtype) != width)) --dtype;
  return dtype;
}

static void swap_bytes(char* data, size_t bytes, size_t width) {
  for (char* number = data; number < data + bytes; number += width) {
    for (char *low = number, *high = number + width - 1; low < high; ++low, --high) {
      const char held = *low;
      *low = *high;
      *high = held;
    }
  }
}

static void replace_data(hostler_array* array, hostler_dtype dtype, const void* data) {
  free((void*)array->data);
  array->dtype = dtype;
  array->data = data;
}

static void from_column_major(hostler_array* array) {
  const size_t width = width_of(array->dtype), count = hostler_bytes(array) / width;
  char* rows = allocate(count * width);
  for (size_t i = 0; i < count; ++i) {
    size_t rest = i, at = 0;
    for (size_t axis = 0; axis < array->rank; ++axis) {
      const size_t size = (size_t)array->shape[axis];
      at = at * size + rest % size;
      rest /= size;
    }
    memcpy(rows + at * width, (const char*)array->data + i * width, width);
  }
  replace_data(array, array->dtype, rows);
}

static __int128 integer_in(hostler_dtype dtype, const char* element) {
  const size_t width = width_of(dtype);
  __int128 n = kind_of(dtype) == 'i' && (signed char)element[width - 1] < 0 ? -1 : 0;
  memcpy(&n, element, width);
  return n;
}

static bool is_whole(hostler_dtype dtype) { return dtype >= HOSTLER_I8 && dtype <= HOSTLER_U64; }

static bool is_wide(hostler_dtype dtype) { return dtype == HOSTLER_F32 || dtype == HOSTLER_F64; }

// Between integers, from float32 to bfloat16, and from a number to a float.
static void convert(const char* path, hostler_array* array, hostler_dtype wanted) {
  const hostler_dtype given = array->dtype;
  const bool are_integers = is_whole(given) && is_whole(wanted);
  const bool is_brain = given == HOSTLER_F32 && wanted == HOSTLER_BF16;
  const bool is_number = !array->rank && (is_whole(given) || is_wide(given)) && is_wide(wanted);
  if (given == wanted || !(are_integers || is_brain || is_number)) return;
  const size_t from = width_of(given), to = width_of(wanted), count = hostler_bytes(array) / from;
  char* converted = allocate(count * to);
  for (size_t i = 0; i < count; ++i) {
    const char* element = (const char*)array->data + i * from;
    bool is_exact = true;
    if (are_integers) {
      const __int128 n = integer_in(given, element);
      is_exact = integer_in(wanted, memcpy(converted + i * to, &n, to)) == n;
    } else if (is_brain) {
      memcpy(converted + i * to, element + 2, 2);
      is_exact = !element[0] && !element[1];
    } else {
      const double x = is_whole(given)        ? (double)integer_in(given, element)
                       : given == HOSTLER_F32 ? *(const float*)element
                                              : *(const double*)element;
      memcpy(converted, wanted == HOSTLER_F32 ? (const void*)&(float){(float)x} : &x, to);
    }
    if (!is_exact) stop("element %zu of %s does not fit the input's dtype exactly", i, path);
  }
  replace_data(array, wanted, converted);
}

hostler_array read_npy(const char* path, hostler_dtype wanted) {
  FILE* file = fopen(path, "rb");
  if (!file) stop("cannot read %s: %s", path, strerror(errno));
  char* header = read_header(path, file);
  const char* descr = value_of(path, header, "descr", "['\"][<>|=][biufcV][0-9]{1,2}['\"]");
  const char* order = value_of(path, header, "fortran_order", "True|False");
  const char* sizes = value_of(path, header, "shape", "\\( *([0-9]{1,18} *, *)*[0-9]{0,18} *\\)");
  int64_t* shape = allocate(HOSTLER_MAX_RANK * sizeof *shape);
  hostler_array array = {dtype_for(descr[2], strtoul(descr + 3, NULL, 10), wanted), .shape = shape};
  bool is_empty = false;
  for (char* end; *(sizes += strspn(sizes, "(, ")) != ')'; sizes = end) {
    if (array.rank == HOSTLER_MAX_RANK) refuse(path);
    is_empty |= !(shape[array.rank++] = strtoll(sizes, &end, 10));
  }
  const size_t bytes = hostler_bytes(&array), width = width_of(array.dtype);
  struct stat status;
  const bool is_plain = !fstat(fileno(file), &status) && S_ISREG(status.st_mode);
  if (!width || (!bytes && !is_empty) || (is_plain && bytes > (size_t)status.st_size)) refuse(path);
  char* data = allocate(bytes);
  if (fread(data, 1, bytes, file) != bytes) refuse(path);
  fclose(file);
  array.data = data;
  if (descr[1] == '>') swap_bytes(data, bytes, descr[2] == 'c' ? width / 2 : width);
  if (*order == 'T') from_column_major(&array);
  free(header);
  convert(path, &array, wanted);
  return array;
}

void free_npy(hostler_array* array) {
  free((void*)array->shape);
  free((void*)array->data);
}

static void write_header(FILE* file, const hostler_array* array) {
  char header[32 * HOSTLER_MAX_RANK];
  int size = sprintf(header, "{'descr': '<%c%zu', 'fortran_order': False, 'shape': (",
                     kind_of(array->dtype), width_of(array->dtype));
  for (size_t axis = 0; axis < array->rank; ++axis) {
    size += sprintf(header + size, "%" PRId64 ",", array->shape[axis]);
  }
  size += sprintf(header + size, ")}");
  // With the ten bytes before it and its line end, it fills whole blocks.
  const int padded = (10 + size + ALIGNMENT) / ALIGNMENT * ALIGNMENT - 10;
  fwrite(MAGIC, sizeof MAGIC, 1, file);
  fprintf(file, "%c%c%c%c%-*s\n", 1, 0, padded % 256, padded / 256, padded - 1, header);
}

void write_npy(const char* path, const hostler_array* result) {
  const size_t bytes = hostler_bytes(result);
  char* data = allocate(bytes);
  if (hostler_read(result, data, bytes)) stop("%s", hostler_error());
  hostler_array array = {result->dtype, result->rank, result->shape, data, NULL};
  if (array.dtype == HOSTLER_BF16) {
    char* wide = allocate(2 * bytes);
    for (size_t at = 0; at < bytes; at += 2) memcpy(wide + 2 * at + 2, data + at, 2);
    replace_data(&array, HOSTLER_F32, wide);
  }
  char* partial;
  if (asprintf(&partial, "%s.%d.partial", path, getpid()) < 0) stop("out of memory");
  FILE* file = fopen(partial, "wb");
  if (file) {
    write_header(file, &array);
    fwrite(array.data, 1, hostler_bytes(&array), file);
  }
  if (!file || fflush(file) || ferror(file) || fsync(fileno(file)) || fclose(file) ||
      rename(partial, path)) {
    const int cause = errno;
    unlink(partial);
    stop("cannot write %s: %s", path, strerror(cause));
  }
  free(partial);
  free((void*)array.data);
}
