#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "array.h"
#include "compile.h"
#include "error.h"
#include "kernels.h"

static hostler_status map_or_fail(int folder, const char* path, const char* name, Bytes* mapped) {
  if (map_file(folder, name, mapped)) return HOSTLER_OK;
  return fail(HOSTLER_BAD_FOLDER, "cannot read %s/%s: %s", path, name, strerror(errno));
}

static hostler_status open_file(int folder, const char* path, File* file) {
  TRY(map_or_fail(folder, path, file->name, &file->content));
  if (file->content.size != (size_t)file->size) {
    return fail(HOSTLER_BAD_FOLDER, "%s/%s is damaged or truncated: it has %zu bytes, not %" PRId64,
                path, file->name, file->content.size, file->size);
  }
  if (checksum(file->content) == file->crc) return HOSTLER_OK;
  return fail(HOSTLER_BAD_FOLDER, "%s/%s is damaged: its checksum does not match", path,
              file->name);
}

static hostler_status place_weights(hostler_model* model) {
  const Manifest* manifest = &model->manifest;
  model->weights = calloc(manifest->weight_count + 1, sizeof *model->weights);
  if (!model->weights) return out_of_memory();
  for (size_t i = 0; i < manifest->weight_count; ++i) {
    const Weight* weight = &manifest->weights[i];
    TRY(share_with_device(model->plugin, weight->type, weight->file->content.data + weight->offset,
                          &model->weights[i].buffer, &model->weights[i].unused));
  }
  if (!model->plugin->is_gpu) return HOSTLER_OK;
  // Once a GPU has its copies, the process need not keep the files' pages.
  for (size_t i = 0; i < manifest->weight_count; ++i) {
    PJRT_Event* unused = model->weights[i].unused;
    model->weights[i].unused = NULL;
    TRY(await_event(model->plugin->api, unused, "copy a weight to the device"));
  }
  for (size_t i = 0; i < manifest->file_count; ++i) {
    const Bytes content = manifest->files[i].content;
    if (content.size) madvise((void*)content.data, content.size, MADV_DONTNEED);
  }
  return HOSTLER_OK;
}

static hostler_status make_slots(hostler_model* model) {
  const Manifest* manifest = &model->manifest;
  model->slots = calloc(manifest->program_count + 1, sizeof *model->slots);
  if (!model->slots) return out_of_memory();
  for (size_t i = 0; i < manifest->entry_count; ++i) {
    for (size_t j = 0; j < manifest->entries[i].program_count; ++j) {
      const Program* program = &manifest->entries[i].programs[j];
      model->slots[program->number] = (Slot){program, PTHREAD_MUTEX_INITIALIZER, NULL};
    }
  }
  return HOSTLER_OK;
}

static int open_folder(int parent, const char* path) {
  return openat(parent, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static hostler_status open_model(hostler_model* model, int folder, const char* path,
                                 const char* plugin, const char* cache) {
  Manifest* manifest = &model->manifest;
  TRY(map_or_fail(folder, path, "manifest.bin", &model->manifest_file));
  TRY(read_manifest(model->manifest_file, path, manifest));
  for (size_t i = 0; i < manifest->file_count; ++i) {
    TRY(open_file(folder, path, &manifest->files[i]));
  }
  TRY(plugin_for(manifest, plugin, &model->plugin));
  for (size_t i = 0; i < manifest->kernel_count; ++i) {
    TRY(register_kernel(model->plugin, path, manifest->files[manifest->kernels[i]].name));
  }
  const int parent = cache ? AT_FDCWD : folder;
  if (!cache) cache = "cache";
  mkdirat(parent, cache, 0755);
  model->cache = open_folder(parent, cache);
  TRY(make_slots(model));
  return place_weights(model);
}

hostler_status hostler_open(const char* path, const char* plugin, const char* cache,
                            hostler_model** opened) {
  if (opened) *opened = NULL;
  if (!path || !opened) return fail(HOSTLER_BAD_ARGUMENT, "the folder or the model is NULL");
  const int folder = open_folder(AT_FDCWD, path);
  if (folder < 0) {
    return fail(
        HOSTLER_BAD_FOLDER, "cannot open the folder %s: %s", path,
        errno == ENOTDIR ? "it is a file; give what `hostler prepare` writes" : strerror(errno));
  }
  // `prepare` holds the lock while it replaces the files.
  flock(folder, LOCK_SH);
  hostler_model* model = malloc(sizeof *model);
  if (model) *model = (hostler_model){.cache = -1};
  const hostler_status status =
      model ? open_model(model, folder, path, plugin, cache) : out_of_memory();
  close(folder);
  if (status) hostler_close(model);
  *opened = status ? NULL : model;
  return status;
}

void hostler_close(hostler_model* model) {
  if (!model) return;
  Manifest* manifest = &model->manifest;
  for (size_t i = 0; model->weights && i < manifest->weight_count; ++i) {
    destroy_buffer(model->plugin->api, model->weights[i].buffer);
    await_event(model->plugin->api, model->weights[i].unused, NULL);
  }
  for (size_t i = 0; model->slots && i < manifest->program_count; ++i) {
    destroy_executable(model->plugin->api, model->slots[i].executable);
  }
  for (size_t i = 0; i < manifest->file_count; ++i) unmap_file(manifest->files[i].content);
  if (model->cache >= 0) close(model->cache);
  free_manifest(manifest);
  unmap_file(model->manifest_file);
  free(model->weights);
  free(model->slots);
  free(model);
}

const hostler_entry* hostler_entries(const hostler_model* model, size_t* count) {
  if (count) *count = model ? model->manifest.entry_count : 0;
  return model ? model->manifest.faces : NULL;
}

const hostler_entry* hostler_find_entry(const hostler_model* model, const char* name) {
  size_t count;
  const hostler_entry* entries = hostler_entries(model, &count);
  if (!name && count == 1) return entries;
  if (!name) name = "main";
  for (size_t i = 0; i < count; ++i) {
    if (!strcmp(entries[i].name, name)) return &entries[i];
  }
  fail(HOSTLER_BAD_ARGUMENT, model ? "there is no entry point '%s'" : "'%s' has no model", name);
  for (size_t i = 0; i < count; ++i) {
    add_to_message("%s'%s'", i ? ", " : "; there is ", entries[i].name);
  }
  return NULL;
}

const void* hostler_file(const hostler_model* model, const char* name, size_t* size) {
  for (size_t i = 0; model && name && i < model->manifest.carried_count; ++i) {
    const CarriedFile* carried = &model->manifest.carried[i];
    if (strcmp(carried->name, name)) continue;
    if (size) *size = carried->file->content.size;
    return carried->file->content.data;
  }
  fail(HOSTLER_BAD_ARGUMENT, "the model has no file '%s'", name ? name : "");
  return NULL;
}

hostler_status hostler_upload(hostler_model* model, const hostler_array* source,
                              hostler_array* uploaded) {
  if (!model || !source || !uploaded) return fail(HOSTLER_BAD_ARGUMENT, "an argument is NULL");
  TRY(check_array(model->plugin, source, "source"));
  const Type type = type_of(source);
  hostler_array made;
  TRY(new_array(model->plugin, type, type, &made));
  const hostler_status status = copy_to_device(model->plugin, source, type, &made.buffer->held);
  if (status) {
    hostler_release(&made, 1);
  } else {
    *uploaded = made;
  }
  return status;
}

hostler_status executable_of(hostler_model* model, size_t program,
                             PJRT_LoadedExecutable** executable) {
  Slot* slot = &model->slots[program];
  hostler_status status = HOSTLER_OK;
  pthread_mutex_lock(&slot->lock);
  if (!slot->executable) {
    status = compile(model->plugin, slot->program, model->cache, &slot->executable);
  }
  *executable = slot->executable;
  pthread_mutex_unlock(&slot->lock);
  return status;
}
