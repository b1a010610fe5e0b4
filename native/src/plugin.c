#include "plugin.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "error.h"

// That of xla-cpu-pjrt 0.0.1. Earlier ones register a kernel by other arguments.
enum { OLDEST_API_MINOR = 81 };

#define OPTION(key, kind, ...)                 \
  {.struct_size = PJRT_NamedValue_STRUCT_SIZE, \
   .name = key,                                \
   .name_size = sizeof key - 1,                \
   .type = PJRT_NamedValue_##kind,             \
   .value_size = 1,                            \
   __VA_ARGS__}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Plugin* started;

static const PJRT_NamedValue* find(const PJRT_NamedValue* values, size_t count, const char* name,
                                   PJRT_NamedValue_Type type) {
  for (const PJRT_NamedValue* value = values; count--; ++value) {
    const bool is_named =
        value->name_size == strlen(name) && !memcmp(value->name, name, value->name_size);
    if (is_named && value->type == type) return value;
  }
  return NULL;
}

static hostler_status load(const char* path, const PJRT_Api** api) {
  // It is never closed, since its threads outlive its client.
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return fail(HOSTLER_BAD_PLUGIN, "cannot load the PJRT plugin: %s", dlerror());
  const PJRT_Api* (*get_api)(void) = dlsym(library, "GetPjrtApi");
  if (!get_api || !(*api = get_api())) {
    return fail(HOSTLER_BAD_PLUGIN, "%s is no PJRT plugin: it has no GetPjrtApi", path);
  }
  const PJRT_Api_Version version = (*api)->pjrt_api_version;
  if (version.major_version == PJRT_API_MAJOR && version.minor_version >= OLDEST_API_MINOR) {
    return HOSTLER_OK;
  }
  return fail(HOSTLER_BAD_PLUGIN, "%s has PJRT's C API %d.%d, and this runner needs %d.%d or later",
              path, version.major_version, version.minor_version, PJRT_API_MAJOR, OLDEST_API_MINOR);
}

static hostler_status check_plugin(const PJRT_Api* api, const char* path, const Manifest* manifest,
                                   bool wants_gpu) {
  ARGUMENTS(Plugin_Attributes, own);
  TRY(CALL(api, Plugin_Attributes, own, "ask the plugin for its versions"));
  if (wants_gpu !=
      !!find(own.attributes, own.num_attributes, "cuda_version", PJRT_NamedValue_kInt64)) {
    return fail(HOSTLER_BAD_PLUGIN, "the folder is prepared for a %s, and %s is %s CUDA plugin",
                wants_gpu ? "GPU" : "CPU", path, wants_gpu ? "no" : "a");
  }
  const PJRT_NamedValue* newest = find(own.attributes, own.num_attributes,
                                       "stablehlo_current_version", PJRT_NamedValue_kInt64List);
  if (!newest || newest->value_size < 2) return HOSTLER_OK;
  const int64_t major = newest->int64_array_value[0], minor = newest->int64_array_value[1];
  if (major != manifest->major ? major > manifest->major : minor >= manifest->minor) {
    return HOSTLER_OK;
  }
  return fail(HOSTLER_BAD_PLUGIN,
              "%s is too old: it reads StableHLO up to %" PRId64 ".%" PRId64
              ", and the programs need %" PRId64 ".%" PRId64,
              path, major, minor, manifest->major, manifest->minor);
}

static char* processor_features(void) {
  FILE* listing = fopen("/proc/cpuinfo", "re");
  char *line = NULL, *features = NULL;
  for (size_t room = 0; listing && !features && getline(&line, &room, listing) > 0;) {
    if (strncmp(line, "flags", 5) && strncmp(line, "Features", 8)) continue;
    line[strlen(line) - 1] = ' ';
    features = strdup(line);
  }
  free(line);
  if (listing) fclose(listing);
  return features ? features : strdup("");
}

static hostler_status describe(Plugin* plugin, const char* path) {
  const PJRT_Api* api = plugin->api;
  const char* doing = "ask the plugin for its device";
  ARGUMENTS(Client_AddressableDevices, all, .client = plugin->client);
  TRY(CALL(api, Client_AddressableDevices, all, doing));
  if (!all.num_addressable_devices) return fail(HOSTLER_BAD_PLUGIN, "%s finds no device", path);
  plugin->device = all.addressable_devices[0];
  ARGUMENTS(Device_GetDescription, about, .device = plugin->device);
  TRY(CALL(api, Device_GetDescription, about, doing));
  ARGUMENTS(DeviceDescription_Kind, kind, .device_description = about.device_description);
  TRY(CALL(api, DeviceDescription_Kind, kind, doing));
  ARGUMENTS(DeviceDescription_Attributes, own, .device_description = about.device_description);
  TRY(CALL(api, DeviceDescription_Attributes, own, doing));
  ARGUMENTS(Client_PlatformVersion, version, .client = plugin->client);
  TRY(CALL(api, Client_PlatformVersion, version, doing));

  const PJRT_NamedValue* capability =
      find(own.attributes, own.num_attributes, "compute_capability", PJRT_NamedValue_kString);
  char* end = stpcpy(plugin->arch, "sm_");
  for (size_t i = 0; capability && i < capability->value_size && i < 8; ++i) {
    const char digit = capability->string_value[i];
    if (digit >= '0' && digit <= '9') *end++ = digit;
  }
  // A plugin does not say which build it is, so its file's size stands for that.
  Dl_info library;
  struct stat file = {0};
  if (dladdr(api, &library)) stat(library.dli_fname, &file);
  const char* flags = getenv("XLA_FLAGS");
  plugin->features = plugin->is_gpu ? strdup("") : processor_features();
  if (plugin->features && asprintf(&plugin->identity, "%d\n%jd\n%.*s\n%.*s\n%s\n%s",
                                   api->pjrt_api_version.minor_version, (intmax_t)file.st_size,
                                   (int)version.platform_version_size, version.platform_version,
                                   (int)kind.device_kind_size, kind.device_kind, plugin->features,
                                   flags ? flags : "") >= 0) {
    return HOSTLER_OK;
  }
  return out_of_memory();
}

static hostler_status start(Plugin* plugin, const char* path) {
  const PJRT_Api* api = plugin->api;
  ARGUMENTS(Plugin_Initialize, initialize);
  TRY(CALL(api, Plugin_Initialize, initialize, "start the plugin"));
  const int64_t first = 0;
  const PJRT_NamedValue for_cpu[] = {OPTION("cpu_device_count", kInt64, .int64_value = 1)};
  const PJRT_NamedValue for_gpu[] = {
      OPTION("visible_devices", kInt64List, .int64_array_value = &first),
      OPTION("preallocate", kBool, .bool_value = false),
      OPTION("memory_fraction", kFloat, .float_value = 0.95f),
  };
  ARGUMENTS(Client_Create, create, .create_options = plugin->is_gpu ? for_gpu : for_cpu,
            .num_options = (plugin->is_gpu ? sizeof for_gpu : sizeof for_cpu) / sizeof *for_cpu);
  if (CALL(api, Client_Create, create, "start the plugin")) return HOSTLER_BAD_PLUGIN;
  plugin->client = create.client;
  return describe(plugin, path);
}

static hostler_status find_or_start(const Manifest* manifest, const char* path, bool wants_gpu,
                                    const Plugin** found) {
  const PJRT_Api* api = NULL;
  TRY(load(path, &api));
  TRY(check_plugin(api, path, manifest, wants_gpu));
  for (*found = started; *found; *found = (*found)->next) {
    if ((*found)->api == api) return HOSTLER_OK;
  }
  Plugin* plugin = malloc(sizeof *plugin);
  if (!plugin) return out_of_memory();
  *plugin = (Plugin){.api = api, .is_gpu = wants_gpu, .next = started};
  const hostler_status status = start(plugin, path);
  if (status) {
    free(plugin->features);
    free(plugin);
  } else {
    *found = started = plugin;
  }
  return status;
}

static hostler_status check_device(const Plugin* plugin, const Manifest* manifest) {
  if (plugin->is_gpu && strcmp(plugin->arch, manifest->arch)) {
    return fail(HOSTLER_BAD_FOLDER, "the folder is prepared for %s: this GPU needs --arch %s",
                manifest->arch, plugin->arch);
  }
  for (size_t i = 0; i < manifest->feature_count; ++i) {
    char word[64];
    snprintf(word, sizeof word, " %s ", manifest->features[i]);
    if (strstr(plugin->features, word)) continue;
    return fail(HOSTLER_BAD_FOLDER,
                "the folder is prepared for %s, and this processor lacks %s: name another --arch",
                manifest->arch, manifest->features[i]);
  }
  return HOSTLER_OK;
}

hostler_status plugin_for(const Manifest* manifest, const char* path, const Plugin** plugin) {
  const bool wants_gpu = !strcmp(manifest->platform, "gpu");
  if (!path || !*path) path = getenv("HOSTLER_PJRT_PLUGIN");
  if (!path || !*path) path = wants_gpu ? HOSTLER_GPU_PLUGIN : HOSTLER_CPU_PLUGIN;
  if (!*path) {
    return fail(HOSTLER_BAD_PLUGIN, "there is no PJRT plugin: set HOSTLER_PJRT_PLUGIN to %s",
                wants_gpu ? "xla_cuda_plugin.so of jax-cuda13-pjrt" : "that of xla-cpu-pjrt");
  }
  const Plugin* found = NULL;
  pthread_mutex_lock(&lock);
  const hostler_status status = find_or_start(manifest, path, wants_gpu, &found);
  pthread_mutex_unlock(&lock);
  TRY(status);
  *plugin = found;
  return check_device(found, manifest);
}
