// An open folder: its files, its weights on the device, and its executables.
#pragma once

#include <pthread.h>

#include "plugin.h"

typedef struct {
  PJRT_Buffer* buffer;
  // Until then the device may read the mapped file.
  PJRT_Event* unused;
} PlacedWeight;

typedef struct {
  const Program* program;
  // Held during the compile, which threads that need one program share.
  pthread_mutex_t lock;
  PJRT_LoadedExecutable* executable;
} Slot;

struct hostler_model {
  Bytes manifest_file;
  Manifest manifest;
  const Plugin* plugin;
  // An open folder, or -1.
  int cache;
  PlacedWeight* weights;
  // By the programs' numbers.
  Slot* slots;
};

hostler_status executable_of(hostler_model* model, size_t program,
                             PJRT_LoadedExecutable** executable);
