// Compiles all of a model's programs, on every core.
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "error.h"
#include "model.h"

// Each takes memory and mappings while it compiles.
enum { MOST_THREADS = 16 };

typedef struct {
  hostler_model* model;
  atomic_size_t next;
  // Of the first failure, which may be in any thread.
  _Atomic hostler_status status;
  char message[MESSAGE_BYTES];
} Work;

static void* compile_some(void* given) {
  Work* work = given;
  for (size_t i; !work->status && (i = work->next++) < work->model->manifest.program_count;) {
    PJRT_LoadedExecutable* executable;
    hostler_status none = HOSTLER_OK;
    const hostler_status status = executable_of(work->model, i, &executable);
    if (status && atomic_compare_exchange_strong(&work->status, &none, status)) {
      strcpy(work->message, hostler_error());
    }
  }
  return NULL;
}

hostler_status hostler_warm(hostler_model* model) {
  if (!model) return fail(HOSTLER_BAD_ARGUMENT, "the model is NULL");
  Work work = {.model = model};
  cpu_set_t cores;
  const int wanted = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
  pthread_t helpers[MOST_THREADS - 1];
  int started = 0;
  while (started + 1 < wanted && started + 1 < MOST_THREADS &&
         !pthread_create(&helpers[started], NULL, compile_some, &work)) {
    ++started;
  }
  compile_some(&work);
  while (started) pthread_join(helpers[--started], NULL);
  return work.status ? fail(work.status, "%s", work.message) : HOSTLER_OK;
}
