#include "binding.h"

#include <inttypes.h>

#include "array.h"
#include "error.h"

static hostler_status with_sizes(const hostler_entry* face, const int64_t* sizes) {
  for (size_t i = 0; i < face->size_count; ++i) {
    add_to_message("%s%s is %" PRId64, i ? ", " : "; ", face->sizes[i].name, sizes[i]);
  }
  return HOSTLER_BAD_ARGUMENT;
}

static hostler_status wrong_type(const hostler_port* port, const hostler_array* input) {
  fail(HOSTLER_BAD_ARGUMENT, "the argument '%s' must be %s, not ", port->name, port->type);
  add_type_to_message(type_of(input));
  return HOSTLER_BAD_ARGUMENT;
}

static hostler_status take_input(const Plugin* plugin, const hostler_port* port,
                                 const PortDetails* details, hostler_array* input) {
  if (input->dtype == HOSTLER_NONE && !input->buffer && !input->data) {
    if (!port->has_default) {
      return fail(HOSTLER_BAD_ARGUMENT, "the argument '%s' is missing: it is %s", port->name,
                  port->type);
    }
    *input = details->fallback;
  }
  TRY(check_array(plugin, input, port->name));
  // A buffer knows its own type, whatever has been written beside it.
  const Type type = type_of(input);
  *input = (hostler_array){type.dtype, type.rank, type.shape, input->data, input->buffer};
  return type.dtype == port->dtype && type.rank == port->rank ? HOSTLER_OK
                                                              : wrong_type(port, input);
}

bool shape_at(const Entry* entry, const int64_t* sizes, const Formula* axes, size_t rank,
              int64_t* shape) {
  Scope scope = {.size_count = entry->face->size_count, .sizes = sizes};
  for (size_t axis = 0; axis < rank; ++axis) {
    if (!evaluate(axes[axis], &scope, &shape[axis]) || shape[axis] < 0) return false;
  }
  return true;
}

static hostler_status check_shapes(const Entry* entry, const hostler_array* inputs,
                                   const int64_t* sizes) {
  const hostler_entry* face = entry->face;
  for (size_t i = 0; i < face->input_count; ++i) {
    int64_t shape[HOSTLER_MAX_RANK];
    const Type wanted = {inputs[i].dtype, inputs[i].rank, shape};
    if (shape_at(entry, sizes, entry->inputs[i].axes, wanted.rank, shape) &&
        same_shape(wanted, type_of(&inputs[i]))) {
      continue;
    }
    wrong_type(&face->inputs[i], &inputs[i]);
    return with_sizes(face, sizes);
  }
  for (size_t i = 0; i < face->size_count; ++i) {
    const hostler_size* size = &face->sizes[i];
    if (sizes[i] >= size->least && sizes[i] <= size->most) continue;
    return fail(HOSTLER_BAD_ARGUMENT,
                "the size %s is %" PRId64 ", and the folder is prepared for %" PRId64
                " to %" PRId64,
                size->name, sizes[i], size->least, size->most);
  }
  return HOSTLER_OK;
}

static bool serves(const Program* program, const int64_t* sizes, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (sizes[i] < program->serves[i].least || sizes[i] > program->serves[i].most) return false;
  }
  return true;
}

hostler_status bind_call(const Plugin* plugin, const Entry* entry, hostler_array* inputs,
                         int64_t* sizes, const Program** program) {
  const hostler_entry* face = entry->face;
  for (size_t i = 0; i < face->input_count; ++i) {
    TRY(take_input(plugin, &face->inputs[i], &entry->inputs[i], &inputs[i]));
  }
  Scope scope = {.input_count = face->input_count, .sizes = sizes, .inputs = inputs};
  for (; scope.size_count < face->size_count; ++scope.size_count) {
    if (evaluate(entry->sizes[scope.size_count], &scope, &sizes[scope.size_count])) continue;
    return fail(HOSTLER_BAD_ARGUMENT, "the arguments' shapes give no value for the size %s",
                face->sizes[scope.size_count].name);
  }
  TRY(check_shapes(entry, inputs, sizes));
  for (size_t i = 0; i < entry->condition_count; ++i) {
    int64_t holds;
    if (evaluate(entry->conditions[i].holds, &scope, &holds) && holds) continue;
    TRY(scope.status);
    fail(HOSTLER_BAD_ARGUMENT, "%s", entry->conditions[i].message);
    return with_sizes(face, sizes);
  }
  for (size_t i = 0; i < entry->program_count; ++i) {
    if (serves(*program = &entry->programs[i], sizes, face->size_count)) return HOSTLER_OK;
  }
  fail(HOSTLER_BAD_ARGUMENT, "the folder has no program for these sizes");
  return with_sizes(face, sizes);
}
