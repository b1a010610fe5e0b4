// mutate COUNT FOLDER FILE...: damages one of the folder's files at a time, opens it and calls it.
// mutate COUNT FOLDER: changes a word of the manifest, and mends its checksum.
//
// It prints how many opens were refused, and how many went on to every result.
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "service.h"

enum { MOST_BYTES = 1 << 20, SORTED = 16384 };

typedef struct {
  size_t size;
  _Alignas(8) char data[MOST_BYTES];
} Content;

static unsigned seed;
static Content original, changed;

static size_t below(size_t limit) { return limit ? (size_t)rand_r(&seed) % limit : 0; }

static void read_file(const char* path, Content* content) {
  FILE* file = fopen(path, "rb");
  REQUIRE(file);
  content->size = fread(content->data, 1, MOST_BYTES / 2, file);
  REQUIRE(feof(file) && !fclose(file));
}

// As a new file, since the process may have the old one mapped as a library.
static void write_file(const char* path, const Content* content) {
  remove(path);
  FILE* file = fopen(path, "wb");
  REQUIRE(file && fwrite(content->data, 1, content->size, file) == content->size && !fclose(file));
}

static void damage(const char* path, const char* other) {
  read_file(path, &changed);
  const size_t at = below(changed.size), rest = changed.size - at;
  const size_t span = 1 + below(below(2) && rest > 8 ? 8 : rest), kind = below(12);
  if (kind < 3) changed.data[at] ^= (char)(1 << below(8));
  if (kind == 3) changed.size = below(8) ? at : 0;
  if (kind == 4) memset(changed.data + at, below(2) ? 0 : 255, span);
  for (size_t i = 0; kind == 5 && i < span; ++i) changed.data[at + i] = (char)below(256);
  if (kind == 6) memmove(changed.data + at, changed.data + at + span, rest - span);
  if (kind == 6) changed.size -= span;
  if (kind == 7) memmove(changed.data + at + span, changed.data + at, rest);
  if (kind == 7 || kind == 8) changed.size += span;
  if (kind == 9) read_file(other, &changed);
  if (kind < 10) {
    write_file(path, &changed);
    return;
  }
  REQUIRE(!remove(path));
  if (kind == 11) REQUIRE(!(below(2) ? mkdir(path, 0700) : mkfifo(path, 0600)));
}

static void forge(const char* path) {
  read_file(path, &changed);
  int64_t* words = (int64_t*)changed.data;
  const size_t count = changed.size / 8, at = 3 + below(count - 3);
  const int64_t next = (int64_t)((uint64_t)words[at] + 1), last = (int64_t)((uint64_t)next - 2);
  const int64_t values[] = {0, 1, -1, 2, 64, next, last, INT64_C(1) << 47, INT64_MIN, INT64_MAX};
  words[at] = values[below(sizeof values / sizeof *values)];
  words[2] = (int64_t)crc32_z(0, (const Bytef*)(words + 3), changed.size - 24);
  write_file(path, &changed);
}

static bool gives_every_result(hostler_model* model) {
  static float descending[SORTED], sorted[SORTED];
  for (int i = 0; i < SORTED; ++i) descending[i] = (float)(SORTED - i);
  Matrix x = random_matrix(&seed);
  hostler_array y[3] = {0}, input = on_host(&x);
  bool is_right = !hostler_call(model, "spread", &input, 1, y, 1) && equals(y, spread(x, 2));
  x.elements[0] = -3;
  is_right &= hostler_call(model, "spread", &input, 1, y + 1, 1) == HOSTLER_CHECK_FAILED;
  is_right &= !hostler_call(model, "order", &HOST(HOSTLER_F32, 1, SHAPE(SORTED), descending), 1,
                            y + 2, 1) &&
              !hostler_read(y + 2, sorted, sizeof sorted);
  for (int i = 0; i < SORTED; ++i) is_right &= sorted[i] == (float)(i + 1);
  size_t size = 0;
  const char* words = hostler_file(model, "text/words.txt", &size);
  hostler_release(y, 3);
  return is_right && size == 7 && !memcmp(words, "one\0two", size);
}

int main(int count, char** words) {
  REQUIRE(count >= 3 && !chdir(words[2]));
  const size_t files = (size_t)count - 3;
  int refused = 0, right = 0;
  for (int trial = 0; trial < atoi(words[1]); ++trial) {
    seed = (unsigned)trial * 2654435761u;
    const char* path = files ? words[3 + below(files)] : "manifest.bin";
    read_file(path, &original);
    files ? damage(path, words[3 + below(files)]) : forge(path);
    hostler_model* model;
    const hostler_status status = hostler_open(".", NULL, NULL, &model);
    const bool is_right = !status && gives_every_result(model);
    // A forged manifest describes another model, which only must not crash.
    if (files) REQUIRE(is_right || (status == HOSTLER_BAD_FOLDER && !model));
    refused += status != HOSTLER_OK;
    right += is_right;
    hostler_close(model);
    write_file(path, &original);
  }
  printf("%d %d\n", refused, right);
  return 0;
}
