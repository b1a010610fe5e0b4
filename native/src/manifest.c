#include "manifest.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the manifest is read in place");

enum { FORMAT_VERSION = 1, WORD = 8, HEADER_BYTES = 3 * WORD };

struct Allocation {
  struct Allocation* next;
  max_align_t items[];
};

typedef struct {
  const int64_t* words;
  size_t left;
  Manifest* manifest;
  // Any fault jumps there, with its status. The manifest owns all that has been allocated.
  jmp_buf stop;
} Reader;

static void require(Reader* reader, bool holds) {
  if (!holds) longjmp(reader->stop, HOSTLER_BAD_FOLDER);
}

static void* allocate(Reader* reader, size_t count, size_t size) {
  struct Allocation* block = calloc(1, sizeof *block + count * size);
  if (!block) longjmp(reader->stop, HOSTLER_OUT_OF_MEMORY);
  block->next = reader->manifest->allocations;
  reader->manifest->allocations = block;
  return block->items;
}

// Allocates `count` items, and runs the statement that follows for each, with its position in `i`.
#define FOR_NEW(items, count)                           \
  (items) = allocate(reader, (count), sizeof *(items)); \
  for (size_t i = 0; i < (count); ++i)

static const int64_t* words(Reader* reader, size_t count) {
  require(reader, count <= reader->left);
  reader->left -= count;
  return (reader->words += count) - count;
}

static int64_t number(Reader* reader) { return *words(reader, 1); }

static int64_t between(Reader* reader, int64_t least, size_t limit) {
  const int64_t value = number(reader);
  require(reader, value >= least && value < (int64_t)limit);
  return value;
}

static size_t position(Reader* reader, size_t limit) { return (size_t)between(reader, 0, limit); }

// Of a list. Each item takes at least a word.
static size_t length(Reader* reader) { return position(reader, reader->left); }

static Bytes bytes(Reader* reader) {
  const size_t size = position(reader, WORD * reader->left);
  const char* data = (const char*)words(reader, size / WORD + 1);
  require(reader, data[size] == 0);
  return (Bytes){data, size};
}

static const char* text(Reader* reader) { return bytes(reader).data; }

static Formula formula(Reader* reader) {
  const size_t count = length(reader);
  return (Formula){count, words(reader, count)};
}

static hostler_dtype dtype(Reader* reader) {
  return (hostler_dtype)between(reader, HOSTLER_BOOL, HOSTLER_F8E5M2FNUZ + 1);
}

static Type shaped(Reader* reader, hostler_dtype element) {
  const size_t rank = length(reader);
  const Type read = {element, rank, words(reader, rank)};
  require(reader, is_valid(read));
  return read;
}

static Type type(Reader* reader) { return shaped(reader, dtype(reader)); }

static const File* file(Reader* reader) {
  return &reader->manifest->files[position(reader, reader->manifest->file_count)];
}

static void read_port(Reader* reader, hostler_port* port, PortDetails* details) {
  port->name = text(reader);
  port->type = text(reader);
  port->dtype = dtype(reader);
  port->rank = position(reader, HOSTLER_MAX_RANK + 1);
  port->shape = words(reader, port->rank);
  FOR_NEW(details->axes, port->rank) details->axes[i] = formula(reader);
  port->is_donated = position(reader, 2);
  port->has_default = position(reader, 2);
  if (!port->has_default) return;
  const Type given = shaped(reader, port->dtype);
  const Bytes elements = bytes(reader);
  require(reader, elements.size == bytes_of(given));
  details->fallback = (hostler_array){given.dtype, given.rank, given.shape, elements.data, NULL};
}

static hostler_port* read_ports(Reader* reader, size_t* count, PortDetails** details) {
  hostler_port* ports;
  *count = length(reader);
  *details = allocate(reader, *count, sizeof **details);
  FOR_NEW(ports, *count) read_port(reader, &ports[i], &(*details)[i]);
  return ports;
}

static void read_check(Reader* reader, size_t results, Check* check) {
  check->piece_count = length(reader);
  FOR_NEW(check->pieces, check->piece_count) {
    Piece* piece = &check->pieces[i];
    piece->text = text(reader);
    piece->array = between(reader, -1, results);
    piece->corner = between(reader, -1, results);
    piece->conversion = between(reader, 0, 'g' + 1);
    piece->precision = between(reader, -1, 100);
  }
}

static void read_program(Reader* reader, const hostler_entry* face, Program* program) {
  program->number = reader->manifest->program_count++;
  program->module = file(reader);
  program->options = file(reader);
  FOR_NEW(program->serves, face->size_count) {
    program->serves[i].least = number(reader);
    program->serves[i].most = number(reader);
  }
  program->padded_count = position(reader, face->size_count + 1);
  FOR_NEW(program->padded, program->padded_count) {
    program->padded[i] = position(reader, face->size_count);
  }
  FOR_NEW(program->inputs, face->input_count) program->inputs[i] = type(reader);
  program->result_count = length(reader);
  FOR_NEW(program->results, program->result_count) program->results[i] = type(reader);
  program->check_count = length(reader);
  require(reader, program->result_count >= face->output_count + (program->check_count > 0));
  FOR_NEW(program->checks, program->check_count) {
    read_check(reader, program->result_count, &program->checks[i]);
  }
}

static void read_entry(Reader* reader, hostler_entry* face, Entry* entry) {
  hostler_size* sizes;
  entry->face = face;
  face->name = text(reader);
  face->size_count = length(reader);
  entry->sizes = allocate(reader, face->size_count, sizeof *entry->sizes);
  FOR_NEW(sizes, face->size_count) {
    sizes[i].name = text(reader);
    sizes[i].least = number(reader);
    sizes[i].most = number(reader);
    entry->sizes[i] = formula(reader);
  }
  face->sizes = sizes;
  face->inputs = read_ports(reader, &face->input_count, &entry->inputs);
  face->outputs = read_ports(reader, &face->output_count, &entry->outputs);
  entry->condition_count = length(reader);
  FOR_NEW(entry->conditions, entry->condition_count) {
    entry->conditions[i].holds = formula(reader);
    entry->conditions[i].message = text(reader);
  }
  entry->weight_count = length(reader);
  FOR_NEW(entry->weights, entry->weight_count) {
    entry->weights[i] = position(reader, reader->manifest->weight_count);
  }
  entry->program_count = length(reader);
  FOR_NEW(entry->programs, entry->program_count) read_program(reader, face, &entry->programs[i]);
}

static void read_files(Reader* reader, Manifest* manifest) {
  const size_t count = length(reader);
  FOR_NEW(manifest->files, count) {
    File* own = &manifest->files[manifest->file_count++];
    own->name = text(reader);
    own->size = between(reader, 0, INT64_MAX);
    own->crc = number(reader);
    require(reader, !strchr(own->name, '/'));
  }
  manifest->kernel_count = length(reader);
  FOR_NEW(manifest->kernels, manifest->kernel_count) manifest->kernels[i] = position(reader, count);
  manifest->carried_count = length(reader);
  FOR_NEW(manifest->carried, manifest->carried_count) {
    manifest->carried[i].name = text(reader);
    manifest->carried[i].file = file(reader);
  }
  manifest->weight_count = length(reader);
  FOR_NEW(manifest->weights, manifest->weight_count) {
    Weight* weight = &manifest->weights[i];
    weight->type = type(reader);
    weight->file = file(reader);
    weight->offset = (size_t)between(reader, 0, INT64_MAX);
    require(reader, weight->offset + bytes_of(weight->type) <= (size_t)weight->file->size);
  }
}

static void read_body(Reader* reader, Manifest* manifest) {
  manifest->platform = text(reader);
  manifest->arch = text(reader);
  manifest->feature_count = length(reader);
  FOR_NEW(manifest->features, manifest->feature_count) manifest->features[i] = text(reader);
  manifest->major = number(reader);
  manifest->minor = number(reader);
  read_files(reader, manifest);
  manifest->entry_count = length(reader);
  manifest->faces = allocate(reader, manifest->entry_count, sizeof *manifest->faces);
  FOR_NEW(manifest->entries, manifest->entry_count) {
    read_entry(reader, &manifest->faces[i], &manifest->entries[i]);
  }
  require(reader, reader->left == 0);
}

hostler_status read_manifest(Bytes whole, const char* folder, Manifest* manifest) {
  if (whole.size < HEADER_BYTES || memcmp(whole.data, "HOSTLERP", WORD)) {
    return fail(HOSTLER_BAD_FOLDER, "the manifest of %s is truncated, or is not hostler's", folder);
  }
  const int64_t* header = (const int64_t*)whole.data;
  if (header[1] != FORMAT_VERSION) {
    return fail(HOSTLER_BAD_FOLDER, "%s has format %" PRId64 ", and this runner reads format %d",
                folder, header[1], FORMAT_VERSION);
  }
  const Bytes body = {whole.data + HEADER_BYTES, whole.size - HEADER_BYTES};
  if (checksum(body) != header[2]) {
    return fail(HOSTLER_BAD_FOLDER, "the manifest of %s is damaged or truncated", folder);
  }
  Reader reader = {(const int64_t*)body.data, body.size / WORD, .manifest = manifest};
  switch (setjmp(reader.stop)) {
    case HOSTLER_OK:
      read_body(&reader, manifest);
      return HOSTLER_OK;
    case HOSTLER_BAD_FOLDER:
      return fail(HOSTLER_BAD_FOLDER, "the manifest of %s is malformed", folder);
    default:
      return out_of_memory();
  }
}

void free_manifest(Manifest* manifest) {
  for (struct Allocation *next, *block = manifest->allocations; block; block = next) {
    next = block->next;
    free(block);
  }
}
