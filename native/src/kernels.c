#include "kernels.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"

// What is needed of PJRT's FFI extension, whose header no plugin's package has.
typedef struct {
  size_t struct_size;
  const char* target;
  size_t target_size;
  void* handler;
  const char* platform;
  size_t platform_size;
  uint32_t traits;
} Registration;

typedef struct {
  PJRT_Extension_Base base;
  void* other_functions[2];
  PJRT_Error* (*register_handler)(Registration* arguments);
} FfiExtension;

// XLA keeps a handler for good. A name holds the hash of its code, so folders may share one.
typedef struct Kernel {
  const Plugin* plugin;
  struct Kernel* next;
  char name[];
} Kernel;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Kernel* registered;

static hostler_status load(const PJRT_Api* api, const char* folder, const char* name) {
  const PJRT_Extension_Base* found = api->extension_start;
  while (found && found->type != PJRT_Extension_Type_FFI) found = found->next;
  if (!found || found->struct_size < sizeof(FfiExtension)) {
    return fail(HOSTLER_BAD_PLUGIN, "the plugin takes no kernels: prepare --kernels portable");
  }
  char path[PATH_MAX + NAME_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  // Globally, so that all kernels share one team of threads.
  void* library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
  void* handler = library ? dlsym(library, "hostler_handler") : NULL;
  if (!handler) return fail(HOSTLER_BAD_FOLDER, "cannot load a kernel: %s", dlerror());
  Registration call = {sizeof call, name, strlen(name), handler, "Host", strlen("Host"), 0};
  return status_of(api, ((const FfiExtension*)found)->register_handler(&call), "add a kernel");
}

static hostler_status load_once(const Plugin* plugin, const char* folder, const char* name) {
  for (const Kernel* kernel = registered; kernel; kernel = kernel->next) {
    if (kernel->plugin == plugin && !strcmp(kernel->name, name)) return HOSTLER_OK;
  }
  TRY(load(plugin->api, folder, name));
  Kernel* kernel = malloc(sizeof *kernel + strlen(name) + 1);
  if (!kernel) return out_of_memory();
  *kernel = (Kernel){plugin, registered};
  strcpy(kernel->name, name);
  registered = kernel;
  return HOSTLER_OK;
}

hostler_status register_kernel(const Plugin* plugin, const char* folder, const char* name) {
  pthread_mutex_lock(&lock);
  const hostler_status status = load_once(plugin, folder, name);
  pthread_mutex_unlock(&lock);
  return status;
}
