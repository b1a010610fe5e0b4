// A plugin with its client and first device. Each starts once, and lasts as long as the process.
#pragma once

#include "manifest.h"
#include "pjrt.h"

typedef struct Plugin {
  const PJRT_Api* api;
  PJRT_Client* client;
  PJRT_Device* device;
  bool is_gpu;
  // A GPU's, such as "sm_90".
  char arch[16];
  // The instruction sets of a CPU, each between spaces.
  char* features;
  // All that a compiled executable depends on, but for its program.
  char* identity;
  struct Plugin* next;
} Plugin;

// The plugin at `path` or, if that is NULL, the default one. It fails unless it suits the folder.
hostler_status plugin_for(const Manifest* manifest, const char* path, const Plugin** plugin);
