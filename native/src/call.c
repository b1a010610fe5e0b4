// One call: its operands go to the device, the executable starts, and the results are wrapped.
#include <stdlib.h>
#include <string.h>

#include "array.h"
#include "binding.h"
#include "checks.h"
#include "error.h"
#include "model.h"

// It owns what it points to, below `program`.
typedef struct {
  hostler_model* model;
  const Entry* entry;
  const Program* program;
  hostler_array *inputs, *outputs;
  // The value of each size, and then of each that is padded.
  int64_t* sizes;
  size_t operand_count, copy_count;
  // `copies` are the operands that were made for this call.
  PJRT_Buffer **operands, **copies, **results;
} Call;

static hostler_status unlike_its_program(const char* name) {
  return fail(HOSTLER_BAD_FOLDER, "the manifest's type of '%s' is not its program's", name);
}

static hostler_status add_copy(Call* call, const hostler_array* array, Type padded) {
  TRY(copy_to_device(call->model->plugin, array, padded, &call->copies[call->copy_count]));
  call->operands[call->operand_count++] = call->copies[call->copy_count++];
  return HOSTLER_OK;
}

// A buffer that the program also reads in another place cannot be given up.
static bool is_donated_duplicate(const Call* call, size_t input) {
  const hostler_entry* face = call->entry->face;
  for (size_t i = 0; face->inputs[input].is_donated && i < face->input_count; ++i) {
    const bool keeps_it = i < input || !face->inputs[i].is_donated;
    if (keeps_it && call->inputs[i].buffer == call->inputs[input].buffer) return true;
  }
  return false;
}

static hostler_status gather_operands(Call* call) {
  const Entry* entry = call->entry;
  const Program* program = call->program;
  if (program->padded_count) {
    const int64_t count = (int64_t)program->padded_count;
    int64_t* values = call->sizes + entry->face->size_count;
    for (int64_t i = 0; i < count; ++i) values[i] = call->sizes[program->padded[i]];
    const hostler_array true_sizes = {HOSTLER_I64, 1, &count, values, NULL};
    TRY(add_copy(call, &true_sizes, type_of(&true_sizes)));
  }
  for (size_t i = 0; i < entry->face->input_count; ++i) {
    const hostler_array* input = &call->inputs[i];
    const Type padded = program->inputs[i];
    if (!fits_in(type_of(input), padded)) return unlike_its_program(entry->face->inputs[i].name);
    if (input->buffer && same_shape(input->buffer->padded, padded) &&
        !is_donated_duplicate(call, i)) {
      call->operands[call->operand_count++] = input->buffer->held;
    } else {
      TRY(add_copy(call, input, padded));
    }
  }
  for (size_t i = 0; i < entry->weight_count; ++i) {
    call->operands[call->operand_count++] = call->model->weights[entry->weights[i]].buffer;
  }
  return HOSTLER_OK;
}

static hostler_status make_outputs(Call* call) {
  const Entry* entry = call->entry;
  for (size_t i = 0; i < entry->face->output_count; ++i) {
    const hostler_port* port = &entry->face->outputs[i];
    int64_t shape[HOSTLER_MAX_RANK];
    const Type type = {port->dtype, port->rank, shape}, padded = call->program->results[i];
    if (!shape_at(entry, call->sizes, entry->outputs[i].axes, port->rank, shape) ||
        !fits_in(type, padded)) {
      return unlike_its_program(port->name);
    }
    TRY(new_array(call->model->plugin, type, padded, &call->outputs[i]));
  }
  return HOSTLER_OK;
}

// Whatever can fail comes before the run if it can, since the run uses up what is donated.
static hostler_status run(Call* call) {
  const Plugin* plugin = call->model->plugin;
  TRY(bind_call(plugin, call->entry, call->inputs, call->sizes, &call->program));
  const Program* program = call->program;
  PJRT_LoadedExecutable* executable;
  TRY(executable_of(call->model, program->number, &executable));
  TRY(make_outputs(call));
  TRY(gather_operands(call));
  call->results = calloc(program->result_count + 1, sizeof *call->results);
  if (!call->results) return out_of_memory();
  PJRT_Event* finished = NULL;
  PJRT_ExecuteOptions options = {.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE};
  ARGUMENTS(LoadedExecutable_Execute, start, .executable = executable, .options = &options,
            .argument_lists = (PJRT_Buffer* const* const*)&call->operands, .num_devices = 1,
            .num_args = call->operand_count, .output_lists = &call->results,
            .device_complete_events = plugin->is_gpu ? NULL : &finished);
  TRY(CALL(plugin->api, LoadedExecutable_Execute, start, "run the program"));
  // A CPU's run would crash if the process ended meanwhile, on the plugin's destroyed statics.
  TRY(await_event(plugin->api, finished, "run the program"));
  const size_t count = call->entry->face->output_count;
  if (program->check_count) TRY(report_checks(plugin, program, count, call->results));
  for (size_t i = 0; i < count; ++i) {
    call->outputs[i].buffer->held = call->results[i];
    call->results[i] = NULL;
  }
  return HOSTLER_OK;
}

static void free_call(Call* call) {
  const PJRT_Api* api = call->model->plugin->api;
  for (size_t i = 0; i < call->copy_count; ++i) destroy_buffer(api, call->copies[i]);
  for (size_t i = 0; call->results && i < call->program->result_count; ++i) {
    destroy_buffer(api, call->results[i]);
  }
  void* const owned[] = {call->inputs,   call->outputs, call->sizes,
                         call->operands, call->copies,  call->results};
  for (size_t i = 0; i < sizeof owned / sizeof *owned; ++i) free(owned[i]);
}

hostler_status hostler_call(hostler_model* model, const char* name, const hostler_array* inputs,
                            size_t input_count, hostler_array* outputs, size_t output_count) {
  const hostler_entry* face = hostler_find_entry(model, name);
  if (!face) return HOSTLER_BAD_ARGUMENT;
  if (input_count > face->input_count || output_count != face->output_count) {
    return fail(HOSTLER_BAD_ARGUMENT, "'%s' has %zu inputs and %zu outputs, not %zu and %zu",
                face->name, face->input_count, face->output_count, input_count, output_count);
  }
  if ((input_count && !inputs) || (output_count && !outputs)) {
    return fail(HOSTLER_BAD_ARGUMENT, "the inputs or the outputs are NULL");
  }
  const Entry* entry = &model->manifest.entries[face - model->manifest.faces];
  Call call = {
      .model = model,
      .entry = entry,
      .inputs = calloc(face->input_count + 1, sizeof *call.inputs),
      .outputs = calloc(output_count + 1, sizeof *call.outputs),
      .sizes = calloc(2 * face->size_count + 1, sizeof *call.sizes),
      .operands = calloc(face->input_count + entry->weight_count + 1, sizeof *call.operands),
      .copies = calloc(face->input_count + 1, sizeof *call.copies),
  };
  const bool has_room = call.inputs && call.outputs && call.sizes && call.operands && call.copies;
  for (size_t i = 0; has_room && i < input_count; ++i) call.inputs[i] = inputs[i];
  const hostler_status status = has_room ? run(&call) : out_of_memory();
  for (size_t i = 0; !status && i < output_count; ++i) outputs[i] = call.outputs[i];
  if (status) hostler_release(call.outputs, output_count);
  free_call(&call);
  return status;
}
