// From a program to an executable, through the cache on disk.
#pragma once

#include "plugin.h"

// `cache` is an open folder, or -1. One that cannot be read or written only costs the compile.
hostler_status compile(const Plugin* plugin, const Program* program, int cache,
                       PJRT_LoadedExecutable** executable);
