// A cached file is a CRC-32, the key with its closing zero, and the executable that the CRC is of.
#include "compile.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"

// Loading an executable takes three for each of its kernels, and XLA aborts if it gets none.
enum { SPARE_MAPPINGS = 16384 };

static hostler_status check_mappings(void) {
  FILE *setting = fopen("/proc/sys/vm/max_map_count", "re"), *maps = fopen("/proc/self/maps", "re");
  long limit = 0, used = 0;
  if (setting && maps && fscanf(setting, "%ld", &limit) == 1) {
    for (int c; (c = getc_unlocked(maps)) != EOF;) used += c == '\n';
  }
  if (setting) fclose(setting);
  if (maps) fclose(maps);
  if (!used || used + SPARE_MAPPINGS < limit) return HOSTLER_OK;
  return fail(HOSTLER_OUT_OF_MEMORY,
              "the process has %ld of its %ld memory mappings, too many to load another program: "
              "prepare fewer --buckets, or raise vm.max_map_count",
              used, limit);
}

static PJRT_LoadedExecutable* load(const Plugin* plugin, int cache, const char* name, Bytes key) {
  Bytes file;
  uint32_t crc;
  if (cache < 0 || !map_file(cache, name, &file)) return NULL;
  const size_t start = sizeof crc + key.size;
  ARGUMENTS(Executable_DeserializeAndLoad, read, .client = plugin->client);
  bool is_loaded = false;
  if (file.size > start && !memcmp(file.data + sizeof crc, key.data, key.size)) {
    const Bytes stored = {file.data + start, file.size - start};
    memcpy(&crc, file.data, sizeof crc);
    read.serialized_executable = stored.data;
    read.serialized_executable_size = stored.size;
    is_loaded =
        crc == checksum(stored) && !CALL(plugin->api, Executable_DeserializeAndLoad, read, NULL);
  }
  unmap_file(file);
  return is_loaded ? read.loaded_executable : NULL;
}

static void store(const PJRT_Api* api, PJRT_Executable* executable, int cache, const char* name,
                  Bytes key) {
  ARGUMENTS(Executable_Serialize, write, .executable = executable);
  if (cache < 0 || CALL(api, Executable_Serialize, write, NULL)) return;
  const Bytes stored = {write.serialized_bytes, write.serialized_bytes_size};
  const uint32_t crc = checksum(stored);
  replace_file(cache, name, (Bytes[]){{(const char*)&crc, sizeof crc}, key, stored}, 3);
  write.serialized_executable_deleter(write.serialized_executable);
}

static hostler_status build(const Plugin* plugin, const Program* program,
                            PJRT_LoadedExecutable** executable) {
  const Bytes module = program->module->content, options = program->options->content;
  const PJRT_Program source = {.struct_size = PJRT_Program_STRUCT_SIZE,
                               .code = (char*)module.data,
                               .code_size = module.size,
                               .format = "mlir",
                               .format_size = strlen("mlir")};
  ARGUMENTS(Client_Compile, call, .client = plugin->client, .program = &source,
            .compile_options = options.data, .compile_options_size = options.size);
  TRY(CALL(plugin->api, Client_Compile, call, "compile the program"));
  *executable = call.executable;
  return HOSTLER_OK;
}

static hostler_status load_or_build(const Plugin* plugin, const Program* program, int cache,
                                    Bytes key, PJRT_LoadedExecutable** executable) {
  const PJRT_Api* api = plugin->api;
  char name[NAME_MAX];
  snprintf(name, sizeof name, "%s.%08" PRIx32, program->module->name, checksum(key));
  const bool is_cached = (*executable = load(plugin, cache, name, key));
  if (!is_cached) TRY(build(plugin, program, executable));
  ARGUMENTS(LoadedExecutable_GetExecutable, inner, .loaded_executable = *executable);
  TRY(CALL(api, LoadedExecutable_GetExecutable, inner, "look at an executable"));
  if (!is_cached) store(api, inner.executable, cache, name, key);
  // A run writes this many results, whatever room it is given.
  ARGUMENTS(Executable_NumOutputs, results, .executable = inner.executable);
  const hostler_status status = CALL(api, Executable_NumOutputs, results, "count the results");
  ARGUMENTS(Executable_Destroy, destroy, .executable = inner.executable);
  CALL(api, Executable_Destroy, destroy, NULL);
  if (status || results.num_outputs == program->result_count) return status;
  return fail(HOSTLER_BAD_FOLDER, "the manifest does not list the results of %s",
              program->module->name);
}

hostler_status compile(const Plugin* plugin, const Program* program, int cache,
                       PJRT_LoadedExecutable** executable) {
  if (!plugin->is_gpu) TRY(check_mappings());
  char* key;
  const char *module = program->module->name, *options = program->options->name;
  if (asprintf(&key, "%s\n%s\n%s", module, options, plugin->identity) < 0) return out_of_memory();
  PJRT_LoadedExecutable* made = NULL;
  const hostler_status status =
      load_or_build(plugin, program, cache, (Bytes){key, strlen(key) + 1}, &made);
  free(key);
  if (status) destroy_executable(plugin->api, made);
  *executable = status ? NULL : made;
  return status;
}
