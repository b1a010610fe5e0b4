// Calls of the entry points that conftest.py exports, with their results worked out in C.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hostler.h"

#define REQUIRE(condition)                                                                   \
  do {                                                                                       \
    if (condition) break;                                                                    \
    fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #condition, hostler_error()); \
    _Exit(1);                                                                                \
  } while (0)
#define SUCCEEDS(call) REQUIRE((call) == HOSTLER_OK)
#define FAILS(call, status, words) REQUIRE((call) == (status) && strstr(hostler_error(), (words)))

#define SHAPE(...) ((const int64_t[]){__VA_ARGS__})
#define HOST(type, axes, sizes, elements) ((hostler_array){type, axes, sizes, elements, NULL})

enum { MOST_ROWS = 3, MOST_COLUMNS = 32, MOST_ELEMENTS = MOST_ROWS * MOST_COLUMNS };

typedef struct {
  int64_t shape[2];
  float elements[MOST_ELEMENTS];
} Matrix;

// Small whole numbers, so that every result is exact.
static inline Matrix random_matrix(unsigned* seed) {
  Matrix x = {{1 + rand_r(seed) % MOST_ROWS, 1 + rand_r(seed) % MOST_COLUMNS}, {0}};
  for (int i = 0; i < MOST_ELEMENTS; ++i) x.elements[i] = (float)(rand_r(seed) % 9);
  return x;
}

static inline hostler_array on_host(const Matrix* x) {
  return HOST(HOSTLER_F32, 2, x->shape, x->elements);
}

// What "spread" gives: x * gain, plus the sum of its row, the number of columns, and the weight 7.
static inline Matrix spread(Matrix x, float gain) {
  for (float* row = x.elements; row < x.elements + x.shape[0] * x.shape[1]; row += x.shape[1]) {
    float sum = (float)x.shape[1] + 7;
    for (int i = 0; i < x.shape[1]; ++i) sum += row[i];
    for (int i = 0; i < x.shape[1]; ++i) row[i] = row[i] * gain + sum;
  }
  return x;
}

static inline bool equals(const hostler_array* y, Matrix expected) {
  float found[MOST_ELEMENTS];
  return y->dtype == HOSTLER_F32 && y->rank == 2 &&
         !memcmp(y->shape, expected.shape, sizeof expected.shape) &&
         hostler_read(y, found, sizeof found) == HOSTLER_OK &&
         !memcmp(found, expected.elements, hostler_bytes(y));
}
