// Reports the first `hl.check` that failed in a run.
#pragma once

#include "plugin.h"

// It waits for the run. The state of the checks follows `output_count` of the program's results.
hostler_status report_checks(const Plugin* plugin, const Program* program, size_t output_count,
                             PJRT_Buffer* const* results);
