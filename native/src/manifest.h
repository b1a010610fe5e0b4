// The manifest of a prepared folder, as docs/prepared-format.md lays it out.
#pragma once

#include "files.h"
#include "formula.h"
#include "types.h"

typedef struct {
  const char* name;
  int64_t size, crc;
  // Set once the file is opened.
  Bytes content;
} File;

typedef struct {
  const char* name;
  const File* file;
} CarriedFile;

typedef struct {
  Type type;
  const File* file;
  size_t offset;
} Weight;

// Text in a check's message, and then perhaps one of the program's results.
typedef struct {
  const char* text;
  // Positions in the results, or -1: the array, and the shape of its true elements.
  int64_t array, corner;
  // As in printf: 'e', 'f', 'g' or 0 for the shortest, and a precision or -1.
  int64_t conversion, precision;
} Piece;

typedef struct {
  size_t piece_count;
  Piece* pieces;
} Check;

typedef struct {
  int64_t least, most;
} Range;

// An entry point for one bucket.
typedef struct {
  // Among all the manifest's programs.
  size_t number;
  const File *module, *options;
  // For each of the entry's sizes, the values that it serves.
  Range* serves;
  // If any sizes are padded, the first operand holds their true values.
  size_t padded_count, *padded;
  Type* inputs;
  // The entry's outputs. With checks: then the number of the first that failed, and what they show.
  size_t result_count;
  Type* results;
  size_t check_count;
  Check* checks;
} Program;

// What a `hostler_port` does not show.
typedef struct {
  Formula* axes;
  hostler_array fallback;
} PortDetails;

typedef struct {
  Formula holds;
  const char* message;
} Condition;

typedef struct {
  const hostler_entry* face;
  // For each size. It reads only the inputs' axes and earlier sizes.
  Formula* sizes;
  PortDetails *inputs, *outputs;
  size_t condition_count;
  Condition* conditions;
  // The last operands, as positions in the manifest's weights.
  size_t weight_count, *weights;
  // The smallest first.
  size_t program_count;
  Program* programs;
} Entry;

typedef struct {
  const char *platform, *arch;
  size_t feature_count;
  const char** features;
  // The StableHLO version that a plugin must read.
  int64_t major, minor;
  size_t file_count, kernel_count, carried_count, weight_count, entry_count, program_count;
  File* files;
  size_t* kernels;
  CarriedFile* carried;
  Weight* weights;
  hostler_entry* faces;
  Entry* entries;
  struct Allocation* allocations;
} Manifest;

// The manifest points into `bytes`, and every position in it is in range. Free it, even if this
// fails.
hostler_status read_manifest(Bytes bytes, const char* folder, Manifest* manifest);
void free_manifest(Manifest* manifest);
