// The C side of benchmarks/native, which does as serve.py does.
//
//   serve FOLDER SECONDS OUT INPUT.npy...   Each request's inputs in turn. It writes OUT/0.npy, ...
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "npy.h"

enum { NEW_TOKENS = 64, MOST_CALLS = 100000 };

static double times[MOST_CALLS], first_result;
static size_t calls;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void require(hostler_status status) {
  if (status) stop("%s", hostler_error());
}

static void note_result(double began) {
  if (!first_result) first_result = now();
  if (calls < MOST_CALLS) times[calls++] = now() - began;
}

static void answer(hostler_model* model, const hostler_array* inputs, size_t count,
                   hostler_array* result) {
  const double began = now();
  hostler_array outputs[hostler_find_entry(model, NULL)->output_count];
  const size_t output_count = sizeof outputs / sizeof *outputs;
  require(hostler_call(model, NULL, inputs, count, outputs, output_count));
  void* room = malloc(hostler_bytes(outputs));
  require(hostler_read(outputs, room, hostler_bytes(outputs)));
  free(room);
  hostler_release(outputs + 1, output_count - 1);
  *result = outputs[0];
  note_result(began);
}

static void generate(hostler_model* model, const hostler_array* prompt, hostler_array* result) {
  const size_t arrays = hostler_find_entry(model, "start")->output_count;
  hostler_array inputs[arrays + 1], outputs[1 + arrays];
  require(hostler_call(model, "start", NULL, 0, inputs, arrays));
  inputs[arrays] = *prompt;
  int32_t tokens[NEW_TOKENS];
  for (int i = 0; i < NEW_TOKENS; ++i) {
    const double began = now();
    require(hostler_call(model, i ? "decode" : "prefill", inputs, arrays + 1, outputs, 1 + arrays));
    hostler_release(inputs, arrays + 1);
    memcpy(inputs, outputs + 1, arrays * sizeof *inputs);
    inputs[arrays] = outputs[0];
    require(hostler_read(outputs, &tokens[i], sizeof *tokens));
    note_result(began);
  }
  hostler_release(inputs, arrays + 1);
  const hostler_array all = {HOSTLER_I32, 1, (int64_t[]){NEW_TOKENS}, tokens, NULL};
  require(hostler_upload(model, &all, result));
}

static int by_value(const void* a, const void* b) {
  const double difference = *(const double*)a - *(const double*)b;
  return (difference > 0) - (difference < 0);
}

// Prints the lines of one of this process's files that hold `word`.
static void print_lines(const char* path, const char* word) {
  char line[4096];
  FILE* file = fopen(path, "r");
  while (file && fgets(line, sizeof line, file)) {
    if (strstr(line, word)) fputs(line, stdout);
  }
  if (file) fclose(file);
}

int main(int count, char** words) {
  if (count < 5) stop("usage: serve FOLDER SECONDS OUT INPUT.npy...");
  hostler_model* model;
  require(hostler_open(words[1], NULL, NULL, &model));
  const hostler_entry* entry = hostler_find_entry(model, NULL);
  const size_t each = entry ? entry->input_count : 1;
  for (size_t request = 0; 4 + (request + 1) * each <= (size_t)count; ++request) {
    hostler_array inputs[each], result = {0};
    for (size_t i = 0; i < each; ++i) {
      inputs[i] = read_npy(words[4 + request * each + i], entry ? entry->inputs[i].dtype : 0);
    }
    for (double end = 0; !end || now() < end;) {
      hostler_release(&result, 1);
      if (!end) calls = 0;
      entry ? answer(model, inputs, each, &result) : generate(model, inputs, &result);
      if (!end) end = now() + atof(words[2]);
    }
    qsort(times, calls, sizeof *times, by_value);
    printf("median: %.9f\n", times[calls / 2]);
    char path[4096];
    snprintf(path, sizeof path, "%s/%zu.npy", words[3], request);
    write_npy(path, &result);
    hostler_release(&result, 1);
    for (size_t i = 0; i < each; ++i) free_npy(&inputs[i]);
  }
  printf("first: %.6f\n", first_result);
  print_lines("/proc/self/status", "VmHWM");
  print_lines("/proc/self/maps", "libpython");
  hostler_close(model);
  return 0;
}
