// Checks a call's arguments against an entry point, and finds its sizes and its program.
#pragma once

#include "plugin.h"

// `inputs` has one array for each of the entry's, and takes the defaults of those left out.
// `sizes` takes each size's value.
hostler_status bind_call(const Plugin* plugin, const Entry* entry, hostler_array* inputs,
                         int64_t* sizes, const Program** program);

// The true shape of an input or an output. Returns whether it has one.
bool shape_at(const Entry* entry, const int64_t* sizes, const Formula* axes, size_t rank,
              int64_t* shape);
