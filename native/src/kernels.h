// The C++ kernels of a folder that is prepared for a CPU.
#pragma once

#include "plugin.h"

// Loads the shared object `name` in `folder`, and makes it the custom call of that name.
hostler_status register_kernel(const Plugin* plugin, const char* folder, const char* name);
