#include "pjrt.h"

#include "error.h"

hostler_status status_of(const PJRT_Api* api, PJRT_Error* error, const char* doing) {
  if (!error) return HOSTLER_OK;
  ARGUMENTS(Error_GetCode, code, .error = error);
  status_of(api, api->PJRT_Error_GetCode(&code), NULL);
  const hostler_status status = code.code == PJRT_Error_Code_RESOURCE_EXHAUSTED
                                    ? HOSTLER_OUT_OF_MEMORY
                                    : HOSTLER_DEVICE_ERROR;
  ARGUMENTS(Error_Message, said, .error = error);
  api->PJRT_Error_Message(&said);
  if (doing) fail(status, "cannot %s: %.*s", doing, (int)said.message_size, said.message);
  ARGUMENTS(Error_Destroy, destroy, .error = error);
  api->PJRT_Error_Destroy(&destroy);
  return status;
}

hostler_status await_event(const PJRT_Api* api, PJRT_Event* event, const char* doing) {
  ARGUMENTS(Event_Await, await, .event = event);
  const hostler_status status = event ? CALL(api, Event_Await, await, doing) : HOSTLER_OK;
  destroy_event(api, event);
  return status;
}

void destroy_event(const PJRT_Api* api, PJRT_Event* event) {
  ARGUMENTS(Event_Destroy, destroy, .event = event);
  if (event) CALL(api, Event_Destroy, destroy, NULL);
}

void destroy_buffer(const PJRT_Api* api, PJRT_Buffer* buffer) {
  ARGUMENTS(Buffer_Destroy, destroy, .buffer = buffer);
  if (buffer) CALL(api, Buffer_Destroy, destroy, NULL);
}

void destroy_executable(const PJRT_Api* api, PJRT_LoadedExecutable* executable) {
  ARGUMENTS(LoadedExecutable_Destroy, destroy, .executable = executable);
  if (executable) CALL(api, LoadedExecutable_Destroy, destroy, NULL);
}
