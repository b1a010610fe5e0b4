// hostler-run: one call of a prepared folder, from .npy files to .npy files.
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "npy.h"

static const char USAGE[] =
    "usage: hostler-run FOLDER [INPUT.npy ...] -o OUT   writes OUT/0.npy, OUT/1.npy, ...\n"
    "       hostler-run FOLDER                          lists the entry points\n"
    "  --entry NAME    the entry point, if it is not main or the only one\n"
    "  --plugin PATH   the PJRT plugin\n"
    "  --cache FOLDER  where compiled executables are kept; '' keeps none\n"
    "  --warm          first compiles every program, which fills the cache\n";

static const struct option OPTIONS[] = {
    {"output", required_argument, NULL, 'o'},
    {"entry", required_argument, NULL, 'e'},
    {"plugin", required_argument, NULL, 'p'},
    {"cache", required_argument, NULL, 'c'},
    {"warm", no_argument, NULL, 'w'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static void list_ports(const char* role, const hostler_port* ports, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    printf("  %s %zu: %s %s%s%s\n", role, i, ports[i].name, ports[i].type,
           ports[i].has_default ? ", with a default" : "", ports[i].is_donated ? ", donated" : "");
  }
}

static void list_entries(const hostler_model* model) {
  size_t count;
  for (const hostler_entry* entry = hostler_entries(model, &count); count--; ++entry) {
    puts(entry->name);
    list_ports("input", entry->inputs, entry->input_count);
    list_ports("output", entry->outputs, entry->output_count);
    for (size_t i = 0; i < entry->size_count; ++i) {
      const hostler_size* size = &entry->sizes[i];
      printf("  %" PRId64 " <= %s <= %" PRId64 "\n", size->least, size->name, size->most);
    }
  }
}

static void run(hostler_model* model, const char* name, char** paths, size_t count,
                const char* folder) {
  const hostler_entry* entry = hostler_find_entry(model, name);
  if (!entry) stop("%s", hostler_error());
  if (count > entry->input_count) {
    stop("'%s' takes %zu inputs, not %zu", entry->name, entry->input_count, count);
  }
  hostler_array* inputs = allocate(count * sizeof *inputs);
  hostler_array* outputs = allocate(entry->output_count * sizeof *outputs);
  for (size_t i = 0; i < count; ++i) inputs[i] = read_npy(paths[i], entry->inputs[i].dtype);
  if (mkdir(folder, 0777) && errno != EEXIST) stop("cannot make %s: %s", folder, strerror(errno));
  if (hostler_call(model, name, inputs, count, outputs, entry->output_count)) {
    stop("%s", hostler_error());
  }
  for (size_t i = 0; i < entry->output_count; ++i) {
    char* path;
    if (asprintf(&path, "%s/%zu.npy", folder, i) < 0) stop("out of memory");
    write_npy(path, &outputs[i]);
    free(path);
  }
  hostler_release(outputs, entry->output_count);
  for (size_t i = 0; i < count; ++i) free_npy(&inputs[i]);
  free(inputs);
  free(outputs);
}

// The library goes on without a cache that it cannot write, but here the cache is the point.
static void warm(hostler_model* model, const char* folder, const char* cache) {
  char own[PATH_MAX];
  snprintf(own, sizeof own, "%s/cache", folder);
  if (!cache) cache = own;
  if (*cache && access(cache, W_OK)) stop("cannot write the cache %s: %s", cache, strerror(errno));
  if (hostler_warm(model)) stop("%s", hostler_error());
}

int main(int count, char** words) {
  const char *output = NULL, *entry = NULL, *plugin = NULL, *cache = NULL;
  bool warms = false, is_misused = false;
  for (int option; (option = getopt_long(count, words, "o:h", OPTIONS, NULL)) != -1;) {
    if (option == 'h') return fputs(USAGE, stdout) < 0;
    if (option == 'o') output = optarg;
    if (option == 'e') entry = optarg;
    if (option == 'p') plugin = optarg;
    if (option == 'c') cache = optarg;
    warms |= option == 'w';
    is_misused |= option == '?';
  }
  if (is_misused || optind == count || (!output && (entry || optind + 1 < count))) {
    fputs(USAGE, stderr);
    return 2;
  }
  // XLA's failures reach us as errors, so its log is only noise.
  setenv("TF_CPP_MIN_LOG_LEVEL", "3", 0);
  hostler_model* model;
  if (hostler_open(words[optind], plugin, cache, &model)) stop("%s", hostler_error());
  if (warms) warm(model, words[optind], cache);
  if (output) {
    run(model, entry, words + optind + 1, (size_t)(count - optind - 1), output);
  } else {
    list_entries(model);
  }
  hostler_close(model);
  return 0;
}
