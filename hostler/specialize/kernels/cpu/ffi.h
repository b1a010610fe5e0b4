// The operands, results and attributes of one call from XLA, over its C API. XLA's C++ wrapper
// would add seconds to each build. A library includes this once, and defines `run`.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

#define EXPORTED __attribute__((visibility("default")))
#define ALWAYS __attribute__((always_inline))
#define INLINE inline ALWAYS

using Index = int64_t;

constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <typename T>
struct Rows {
  T* data;
  Index stride;

  INLINE T* operator[](Index row) const { return data + row * stride; }
  INLINE Rows from(Index row, Index column) const { return {(*this)[row] + column, stride}; }
};

// A row-major array.
struct Buffer {
  const XLA_FFI_Buffer* held;

  template <typename T>
  T* data() const {
    return static_cast<T*>(held->data);
  }
  int rank() const { return held->rank; }
  Index dim(int axis) const { return held->dims[axis]; }
};

struct Call {
  const XLA_FFI_CallFrame* frame;

  int operand_count() const { return frame->args.size; }
  int result_count() const { return frame->rets.size; }
  Buffer operand(int i) const { return {static_cast<XLA_FFI_Buffer*>(frame->args.args[i])}; }
  Buffer result(int i) const { return {static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i])}; }

  // An int from Python is an Index, and a float is a double. One that was not given is 0.
  template <typename T = Index>
  T attribute(const char* name) const {
    for (Index i = 0; i < frame->attrs.size; ++i) {
      const XLA_FFI_ByteSpan* own = frame->attrs.names[i];
      if (own->len == strlen(name) && memcmp(own->ptr, name, own->len) == 0) {
        return *static_cast<T*>(static_cast<XLA_FFI_Scalar*>(frame->attrs.attrs[i])->value);
      }
    }
    return 0;
  }
};

static void run(const Call& call);

extern "C" EXPORTED XLA_FFI_Error* hostler_handler(XLA_FFI_CallFrame* frame) {
  // XLA first asks which version of its API the handler needs, and ignores one that needs a later
  // version than its own. The C runner's plugin has 0.2, and is older than any jaxlib's header.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    auto* asked = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    asked->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 2};
    asked->traits = 0;
    asked->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
  } else {
    run(Call{frame});
  }
  return nullptr;
}
