#include "array.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"

Type type_of(const hostler_array* array) {
  return array->buffer ? array->buffer->type : (Type){array->dtype, array->rank, array->shape};
}

size_t hostler_bytes(const hostler_array* array) {
  return array && is_valid(type_of(array)) ? bytes_of(type_of(array)) : 0;
}

hostler_status new_array(const Plugin* plugin, Type type, Type padded, hostler_array* array) {
  const size_t rank = type.rank;
  hostler_buffer* buffer = malloc(sizeof *buffer + 2 * rank * sizeof(int64_t));
  if (!buffer) return out_of_memory();
  int64_t* shapes = buffer->shapes;
  *buffer =
      (hostler_buffer){plugin, NULL, {type.dtype, rank, shapes}, {type.dtype, rank, shapes + rank}};
  for (size_t axis = 0; axis < rank; ++axis) {
    shapes[axis] = type.shape[axis];
    shapes[rank + axis] = padded.shape[axis];
  }
  *array = (hostler_array){type.dtype, rank, shapes, NULL, buffer};
  return HOSTLER_OK;
}

void hostler_release(hostler_array* arrays, size_t count) {
  for (size_t i = 0; arrays && i < count; ++i) {
    hostler_buffer* buffer = arrays[i].buffer;
    if (buffer) destroy_buffer(buffer->plugin->api, buffer->held);
    free(buffer);
    arrays[i] = (hostler_array){0};
  }
}

hostler_status check_array(const Plugin* plugin, const hostler_array* array, const char* name) {
  const hostler_status bad = HOSTLER_BAD_ARGUMENT;
  if (array->buffer) {
    if (array->buffer->plugin != plugin) return fail(bad, "'%s' is on another device", name);
    ARGUMENTS(Buffer_IsDeleted, ask, .buffer = array->buffer->held);
    TRY(CALL(plugin->api, Buffer_IsDeleted, ask, "look at an array"));
    if (!ask.is_deleted) return HOSTLER_OK;
    return fail(bad, "'%s' was donated to an earlier call: go on with that call's results", name);
  }
  if (!is_valid(type_of(array))) {
    fail(bad, "'%s' has no valid dtype and shape: ", name);
    add_type_to_message(type_of(array));
    return bad;
  }
  return array->data || !hostler_bytes(array) ? HOSTLER_OK : fail(bad, "'%s' has no data", name);
}

static hostler_status from_host(const Plugin* plugin, Type type, const void* data,
                                PJRT_HostBufferSemantics semantics, PJRT_Buffer** buffer,
                                PJRT_Event** unused) {
  ARGUMENTS(Client_BufferFromHostBuffer, put, .client = plugin->client, .data = data ? data : "",
            .type = pjrt_type(type.dtype), .dims = type.shape, .num_dims = type.rank,
            .host_buffer_semantics = semantics, .device = plugin->device);
  TRY(CALL(plugin->api, Client_BufferFromHostBuffer, put, "copy an array to the device"));
  *buffer = put.buffer;
  if (unused) {
    *unused = put.done_with_host_buffer;
  } else {
    destroy_event(plugin->api, put.done_with_host_buffer);
  }
  return HOSTLER_OK;
}

hostler_status share_with_device(const Plugin* plugin, Type type, const void* data,
                                 PJRT_Buffer** buffer, PJRT_Event** unused) {
  return from_host(plugin, type, data, PJRT_HostBufferSemantics_kImmutableZeroCopy, buffer, unused);
}

static hostler_status pad_to_device(const Plugin* plugin, Type type, const void* data, Type padded,
                                    PJRT_Buffer** buffer) {
  const PJRT_HostBufferSemantics copying = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall;
  if (same_shape(type, padded)) return from_host(plugin, type, data, copying, buffer, NULL);
  // Any values would do. Zeros keep a loop over garbage, or a subnormal, from being slow.
  char* room = calloc(bytes_of(padded) + 1, 1);
  if (!room) return out_of_memory();
  copy_corner(type, data, padded, room);
  const hostler_status status = from_host(plugin, padded, room, copying, buffer, NULL);
  free(room);
  return status;
}

hostler_status copy_to_device(const Plugin* plugin, const hostler_array* array, Type padded,
                              PJRT_Buffer** buffer) {
  const hostler_buffer* source = array->buffer;
  if (!source) return pad_to_device(plugin, type_of(array), array->data, padded, buffer);
  char* elements = NULL;
  TRY(copy_to_host(plugin, source->held, source->type, source->padded, &elements));
  const hostler_status status = pad_to_device(plugin, source->type, elements, padded, buffer);
  free(elements);
  return status;
}

static hostler_status to_host(const PJRT_Api* api, PJRT_Buffer* buffer, Type type, char* room) {
  int64_t minor_to_major[HOSTLER_MAX_RANK];
  for (size_t i = 0; i < type.rank; ++i) minor_to_major[i] = (int64_t)(type.rank - 1 - i);
  PJRT_Buffer_MemoryLayout row_major = {
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major,
                .minor_to_major_size = type.rank}};
  ARGUMENTS(Buffer_ToHostBuffer, get, .src = buffer, .host_layout = &row_major, .dst = room,
            .dst_size = bytes_of(type));
  TRY(CALL(api, Buffer_ToHostBuffer, get, "read an array"));
  return await_event(api, get.event, "compute an array");
}

static hostler_status trim_to_host(const PJRT_Api* api, PJRT_Buffer* buffer, Type corner,
                                   Type padded, char* destination) {
  if (same_shape(corner, padded) && destination) return to_host(api, buffer, padded, destination);
  char* room = malloc(bytes_of(padded) + 1);
  if (!room) return out_of_memory();
  const hostler_status status = to_host(api, buffer, padded, room);
  if (!status) copy_corner(padded, room, corner, destination);
  free(room);
  return status;
}

hostler_status copy_to_host(const Plugin* plugin, PJRT_Buffer* buffer, Type corner, Type padded,
                            char** elements) {
  char* room = malloc(bytes_of(corner) + 1);
  if (!room) return out_of_memory();
  const hostler_status status = trim_to_host(plugin->api, buffer, corner, padded, room);
  if (status) free(room);
  *elements = status ? NULL : room;
  return status;
}

hostler_status hostler_read(const hostler_array* array, void* destination, size_t size) {
  const hostler_buffer* buffer = array ? array->buffer : NULL;
  if (!buffer) return fail(HOSTLER_BAD_ARGUMENT, "the array to read is not on a device");
  const size_t needed = bytes_of(buffer->type), room = destination ? size : 0;
  if (room < needed) {
    return fail(HOSTLER_BAD_ARGUMENT, "the array takes %zu bytes, and there is room for %zu",
                needed, room);
  }
  TRY(check_array(buffer->plugin, array, "array"));
  return trim_to_host(buffer->plugin->api, buffer->held, buffer->type, buffer->padded, destination);
}
