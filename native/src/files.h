// Files in an open folder, mapped into memory.
#pragma once

#include "hostler.h"

typedef struct {
  const char* data;
  size_t size;
} Bytes;

// If it fails, errno says why.
bool map_file(int folder, const char* name, Bytes* mapped);
void unmap_file(Bytes mapped);
// The CRC-32 of zlib.
uint32_t checksum(Bytes bytes);
// The file appears whole, or not at all.
bool replace_file(int folder, const char* name, const Bytes* parts, size_t count);
