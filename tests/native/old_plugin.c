// A plugin from before any that the runner takes. It has no functions, so none may be called.
#include <pjrt_c_api.h>

const PJRT_Api* GetPjrtApi(void) {
  static const PJRT_Api api = {.pjrt_api_version = {.major_version = 0, .minor_version = 40}};
  return &api;
}
