// scenarios NAME FOLDER: uses the library as a program would, on the folder of conftest.py.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "service.h"

// From the sanitizer's runtime, whose header gcc lacks.
size_t __sanitizer_get_current_allocated_bytes(void);

static const char* folder;

static void check_spread(hostler_model* model, unsigned* seed) {
  const Matrix x = random_matrix(seed);
  const float gain = (float)(rand_r(seed) % 5);
  hostler_array y, inputs[] = {on_host(&x), HOST(HOSTLER_F32, 0, NULL, &gain)};
  SUCCEEDS(hostler_call(model, "spread", inputs, 2, &y, 1));
  REQUIRE(equals(&y, spread(x, gain)));
  hostler_release(&y, 1);
}

// The message shows a number that only this call has.
static void check_failure(hostler_model* model, unsigned* seed) {
  Matrix x = random_matrix(seed);
  x.elements[0] = (float)(-1 - rand_r(seed) % 1000);
  char words[32];
  snprintf(words, sizeof words, "is %g, below", x.elements[0]);
  hostler_array y = {0}, input = on_host(&x);
  FAILS(hostler_call(model, "spread", &input, 1, &y, 1), HOSTLER_CHECK_FAILED, words);
  REQUIRE(!y.buffer);
}

static void listing(hostler_model* model) {
  size_t count, size;
  const hostler_entry *entries = hostler_entries(model, &count), *entry = &entries[0];
  REQUIRE(count == 3 && entry == hostler_find_entry(model, "spread"));
  REQUIRE(entry->input_count == 2 && entry->output_count == 1 && entry->size_count == 2);
  const hostler_port *x = &entry->inputs[0], *state = &entries[1].inputs[0];
  REQUIRE(!strcmp(x->name, "x") && !strcmp(x->type, "f32[batch,n]") && x->dtype == HOSTLER_F32);
  REQUIRE(x->rank == 2 && x->shape[1] == -1 && !x->has_default && entry->inputs[1].has_default);
  REQUIRE(!strcmp(entry->sizes[1].name, "n") && entry->sizes[1].most == MOST_COLUMNS);
  REQUIRE(state->is_donated && !x->is_donated && state->shape[0] == 4);
  const char* words = hostler_file(model, "text/words.txt", &size);
  REQUIRE(words && size == 7 && !memcmp(words, "one\0two", size));
  REQUIRE(!hostler_file(model, "other", &size) && strstr(hostler_error(), "no file 'other'"));
}

static void bad_calls(hostler_model* model) {
  static const float x[4 * 40];
  const hostler_array good = HOST(HOSTLER_F32, 2, SHAPE(2, 3), x);
  const struct {
    hostler_array input;
    const char* words;
  } cases[] = {
      {HOST(HOSTLER_I32, 2, SHAPE(2, 3), x), "'x' must be f32[batch,n], not i32[2,3]"},
      {HOST(HOSTLER_F32, 1, SHAPE(6), x), "'x' must be f32[batch,n], not f32[6]"},
      {HOST(HOSTLER_F32, 2, SHAPE(4, 3), x), "batch is 4, and the folder is prepared for 1 to 3"},
      {HOST(HOSTLER_F32, 2, SHAPE(2, 33), x), "n is 33, and the folder is prepared for 1 to 32"},
      {HOST(HOSTLER_F32, 2, SHAPE(0, 3), NULL), "batch is 0"},
      {HOST(HOSTLER_F32, 2, SHAPE(2, -3), x), "no valid dtype and shape: f32[2,-3]"},
      {HOST(HOSTLER_F32, 2, SHAPE(INT64_MAX, INT64_MAX), x), "no valid dtype and shape"},
      {HOST(HOSTLER_F32, 2, NULL, x), "no valid dtype and shape"},
      {HOST((hostler_dtype)99, 2, SHAPE(2, 3), x), "no valid dtype and shape: ?[2,3]"},
      {HOST(HOSTLER_NONE, 2, SHAPE(2, 3), x), "no valid dtype and shape"},
      {HOST(HOSTLER_F32, 2, SHAPE(2, 3), NULL), "'x' has no data"},
      {{0}, "'x' is missing"},
  };
  const hostler_status bad = HOSTLER_BAD_ARGUMENT;
  hostler_array y[2] = {0}, many[3] = {good, good, good};
  for (size_t i = 0; i < sizeof cases / sizeof *cases; ++i) {
    FAILS(hostler_call(model, "spread", &cases[i].input, 1, y, 1), bad, cases[i].words);
  }
  FAILS(hostler_call(model, "spread", many, 2, y, 1), bad, "'gain' must be f32[], not f32[2,3]");
  FAILS(hostler_call(model, "spread", many, 3, y, 1), bad, "2 inputs and 1 outputs, not 3 and 1");
  FAILS(hostler_call(model, "spread", many, 1, y, 2), bad, "not 1 and 2");
  FAILS(hostler_call(model, "spread", NULL, 1, y, 1), bad, "NULL");
  FAILS(hostler_call(model, "spread", many, 1, NULL, 1), bad, "NULL");
  FAILS(hostler_call(model, "sprad", many, 1, y, 1), bad, "there is 'spread', 'add', 'order'");
  FAILS(hostler_call(model, NULL, many, 1, y, 1), bad, "no entry point 'main'");
  FAILS(hostler_call(NULL, "spread", many, 1, y, 1), bad, "no model");
  FAILS(hostler_upload(model, &cases[5].input, y), bad, "no valid");
  FAILS(hostler_warm(NULL), bad, "NULL");
  FAILS(hostler_open(NULL, NULL, NULL, &(hostler_model*){NULL}), bad, "NULL");
  REQUIRE(!y[0].buffer && !hostler_bytes(&cases[5].input));

  float room[6];
  SUCCEEDS(hostler_call(model, "spread", &good, 1, y, 1));
  FAILS(hostler_read(y, room, sizeof room - 1), bad, "takes 24 bytes, and there is room for 23");
  FAILS(hostler_read(y, NULL, sizeof room), bad, "room for 0");
  FAILS(hostler_read(&good, room, sizeof room), bad, "not on a device");
  hostler_release(y, 2);
  hostler_release(y, 2);
  FAILS(hostler_read(y, room, sizeof room), bad, "not on a device");
}

// A padded result goes into the next call as it lies. An upload has no padding, and gets some.
static void chaining(hostler_model* model) {
  for (unsigned seed = 0, trial = 0; trial < 40; ++trial) {
    const Matrix x = random_matrix(&seed);
    hostler_array steps[3], source = on_host(&x);
    SUCCEEDS(hostler_upload(model, &source, &steps[0]));
    SUCCEEDS(hostler_call(model, "spread", &steps[0], 1, &steps[1], 1));
    SUCCEEDS(hostler_call(model, "spread", &steps[1], 1, &steps[2], 1));
    REQUIRE(equals(&steps[2], spread(spread(x, 2), 2)) && equals(&steps[0], x));
    hostler_release(steps, 3);
  }
}

// "add" gives state + other * [1, 2, 3, 4].
static void donation(hostler_model* model) {
  int32_t ones[4] = {1, 1, 1, 1}, found[4];
  hostler_array state, other, host = HOST(HOSTLER_I32, 1, SHAPE(4), ones);
  SUCCEEDS(hostler_upload(model, &host, &other));
  SUCCEEDS(hostler_call(model, "add", (hostler_array[]){host, host}, 2, &state, 1));
  for (int step = 0; step < 100; ++step) {
    hostler_array given[] = {state, other}, unused;
    SUCCEEDS(hostler_call(model, "add", given, 2, &state, 1));
    FAILS(hostler_call(model, "add", given, 2, &unused, 1), HOSTLER_BAD_ARGUMENT, "was donated");
    FAILS(hostler_read(given, found, sizeof found), HOSTLER_BAD_ARGUMENT, "was donated");
    hostler_release(given, 1);
  }
  hostler_array twice[] = {state, state};
  SUCCEEDS(hostler_call(model, "add", twice, 2, &state, 1));
  SUCCEEDS(hostler_read(&state, found, sizeof found));
  for (int i = 1; i <= 4; ++i) REQUIRE(found[i - 1] == (1 + 101 * i) * (1 + i) && ones[i - 1] == 1);
  hostler_release((hostler_array[]){state, other, twice[0]}, 3);
}

// On a GPU, each model is closed while its run may still read the weights.
static void closing(hostler_model* first) {
  const int32_t ones[4] = {1, 1, 1, 1};
  int32_t found[4];
  hostler_array state, host = HOST(HOSTLER_I32, 1, SHAPE(4), ones);
  SUCCEEDS(hostler_upload(first, &host, &state));
  for (int step = 0; step < 20; ++step) {
    hostler_model* model;
    hostler_array given[] = {state, host};
    SUCCEEDS(hostler_open(folder, NULL, NULL, &model));
    SUCCEEDS(hostler_call(model, "add", given, 2, &state, 1));
    hostler_close(model);
    hostler_release(given, 1);
  }
  SUCCEEDS(hostler_read(&state, found, sizeof found));
  REQUIRE(found[0] == 21 && found[3] == 81);
  hostler_release(&state, 1);
}

static void* serve(void* model) {
  static _Atomic unsigned seeds;
  unsigned seed = seeds++;
  if (seed == 0) SUCCEEDS(hostler_warm(model));
  for (int call = 0; call < 200; ++call) (call % 5 ? check_spread : check_failure)(model, &seed);
  return NULL;
}

// With no cache, so that the threads also meet in the compiles.
static void threads(hostler_model* cached) {
  hostler_model* model;
  SUCCEEDS(hostler_open(folder, NULL, "", &model));
  pthread_t started[8];
  for (int i = 0; i < 8; ++i) {
    REQUIRE(!pthread_create(&started[i], NULL, serve, i % 4 == 3 ? cached : model));
  }
  for (int i = 0; i < 8; ++i) pthread_join(started[i], NULL);
  hostler_close(model);
}

// A plugin keeps records of up to a few thousand runs, and then drops them. So the heap goes up and
// down, and only its lowest point says what is kept for good.
static size_t heap_floor(hostler_model* model) {
  size_t lowest = SIZE_MAX;
  for (unsigned seed = 0, call = 0; call < 5000; ++call) {
    (call % 5 ? check_spread : check_failure)(model, &seed);
    if (call % 100 == 0) bad_calls(model);
    const size_t used = __sanitizer_get_current_allocated_bytes();
    if (used < lowest) lowest = used;
  }
  return lowest;
}

// Over 10,000 calls. It also shows memory that can still be reached, which no leak report would.
static void growth(hostler_model* model) {
  SUCCEEDS(hostler_warm(model));
  heap_floor(model);
  const size_t before = heap_floor(model);
  heap_floor(model);
  printf("%td\n", (ptrdiff_t)(heap_floor(model) - before));
}

// For a folder with a long run and no weights, which nothing else would wait for.
static void leaving(hostler_model* model) {
  hostler_array y;
  SUCCEEDS(hostler_call(model, NULL, &HOST(HOSTLER_I32, 0, NULL, &(int32_t){100}), 1, &y, 1));
  hostler_release(&y, 1);
}

// XLA would abort if it could not map an executable.
static void crowding(hostler_model* model) {
  long limit;
  FILE* setting = fopen("/proc/sys/vm/max_map_count", "r");
  REQUIRE(setting && fscanf(setting, "%ld", &limit) == 1 && !fclose(setting));
  const size_t page = (size_t)getpagesize(), size = (size_t)(limit - 4000) * page;
  char* pages = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  for (size_t at = 0; at < size; at += 2 * page) REQUIRE(!mprotect(pages + at, page, PROT_READ));
  FAILS(hostler_warm(model), HOSTLER_OUT_OF_MEMORY, "memory mappings");
  munmap(pages, size);
  SUCCEEDS(hostler_warm(model));
}

int main(int count, char** words) {
#define SCENARIO(name) \
  {                    \
    #name, name        \
  }
  const struct {
    const char* name;
    void (*run)(hostler_model* model);
  } scenarios[] = {SCENARIO(listing),  SCENARIO(bad_calls), SCENARIO(chaining),
                   SCENARIO(donation), SCENARIO(closing),   SCENARIO(threads),
                   SCENARIO(growth),   SCENARIO(leaving),   SCENARIO(crowding)};
  REQUIRE(count == 3);
  for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; ++i) {
    if (strcmp(scenarios[i].name, words[1])) continue;
    hostler_model* model;
    SUCCEEDS(hostler_open(folder = words[2], NULL, NULL, &model));
    scenarios[i].run(model);
    hostler_close(model);
    return 0;
  }
  return 2;
}
