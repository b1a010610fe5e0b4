// Runs a folder that `hostler prepare` wrote, through a PJRT plugin. docs/native.md is the manual.
//
// A folder may hold machine code, so open only one that you would trust as a library.
// Any threads may use one model, and one array, at once.
#ifndef HOSTLER_H
#define HOSTLER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// After any status but HOSTLER_OK, `hostler_error` has the cause.
typedef enum {
  HOSTLER_OK,
  // A wrong name, count, dtype or shape, a size out of range, or an array that was donated.
  HOSTLER_BAD_ARGUMENT,
  // The folder is missing, damaged, of a later format, or for another kind of device.
  HOSTLER_BAD_FOLDER,
  // The plugin is missing, too old, for another platform, or finds no device.
  HOSTLER_BAD_PLUGIN,
  // An `hl.check` in the program failed.
  HOSTLER_CHECK_FAILED,
  // The plugin could not compile, copy or run.
  HOSTLER_DEVICE_ERROR,
  HOSTLER_OUT_OF_MEMORY,
} hostler_status;

typedef enum {
  // The dtype of an array that is all zero bytes. As an input, that asks for the default.
  HOSTLER_NONE,
  HOSTLER_BOOL,
  HOSTLER_I8,
  HOSTLER_I16,
  HOSTLER_I32,
  HOSTLER_I64,
  HOSTLER_U8,
  HOSTLER_U16,
  HOSTLER_U32,
  HOSTLER_U64,
  HOSTLER_F16,
  HOSTLER_BF16,
  HOSTLER_F32,
  HOSTLER_F64,
  HOSTLER_C64,
  HOSTLER_C128,
  HOSTLER_F8E3M4,
  HOSTLER_F8E4M3,
  HOSTLER_F8E4M3FN,
  HOSTLER_F8E4M3FNUZ,
  HOSTLER_F8E5M2,
  HOSTLER_F8E5M2FNUZ,
} hostler_dtype;

enum { HOSTLER_MAX_RANK = 64 };

typedef struct hostler_model hostler_model;
typedef struct hostler_buffer hostler_buffer;

// Row-major. One of yours has `data`, which is read only during the call that is given it. One from
// this library has `buffer`: it is on the device, and lives until `hostler_release`.
typedef struct {
  hostler_dtype dtype;
  size_t rank;
  const int64_t* shape;
  const void* data;
  hostler_buffer* buffer;
} hostler_array;

// An input or an output of an entry point.
typedef struct {
  const char* name;
  // Such as "f32[batch,784]".
  const char* type;
  hostler_dtype dtype;
  size_t rank;
  // -1 where it depends on the call.
  const int64_t* shape;
  bool has_default;
  // A call may use up the array on the device that it is given here.
  bool is_donated;
} hostler_port;

// A named size, and the range that was prepared. It includes both ends.
typedef struct {
  const char* name;
  int64_t least, most;
} hostler_size;

typedef struct {
  const char* name;
  size_t input_count, output_count, size_count;
  const hostler_port *inputs, *outputs;
  const hostler_size* sizes;
} hostler_entry;

// Why this thread's last failure happened.
const char* hostler_error(void);

// Checks every file, and puts the weights on the device. It compiles nothing.
// `plugin`: a PJRT plugin's path. NULL takes $HOSTLER_PJRT_PLUGIN, or else the one the build found.
// `cache`: a folder for compiled executables. NULL takes `cache` in `folder`, and "" keeps none.
hostler_status hostler_open(const char* folder, const char* plugin, const char* cache,
                            hostler_model** model);

// No other thread may be using the model. Its results stay valid. NULL is ignored.
void hostler_close(hostler_model* model);

// What these three return lives as long as the model.
const hostler_entry* hostler_entries(const hostler_model* model, size_t* count);
// A NULL `name` is "main", or the only entry point. If there is none, it fails with NULL.
const hostler_entry* hostler_find_entry(const hostler_model* model, const char* name);
// A file that travelled in the bundle, such as a tokenizer. If there is none, it fails with NULL.
const void* hostler_file(const hostler_model* model, const char* name, size_t* size);

// Compiles every program on all cores, or loads it from the cache, so that no call waits for that.
hostler_status hostler_warm(hostler_model* model);

// Runs an entry point. On a GPU, unless the program has checks, it may return before the run has
// ended. Inputs left off the end take their defaults. A failure leaves `outputs` alone.
hostler_status hostler_call(hostler_model* model, const char* entry, const hostler_array* inputs,
                            size_t input_count, hostler_array* outputs, size_t output_count);

// Copies an array of yours to the model's device, to be given to many calls. That saves nothing if
// they pad it, since each then copies it through the host.
hostler_status hostler_upload(hostler_model* model, const hostler_array* source,
                              hostler_array* uploaded);

// Waits for an array on the device, and copies it. `size` is the room at `destination`, in bytes.
hostler_status hostler_read(const hostler_array* array, void* destination, size_t size);

// Frees those that are on the device, and sets each array to zero bytes.
void hostler_release(hostler_array* arrays, size_t count);

// The bytes that an array's elements take. It is 0 if its dtype or its shape is not valid.
size_t hostler_bytes(const hostler_array* array);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
