#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

static bool map_descriptor(int file, Bytes* mapped) {
  struct stat status;
  if (fstat(file, &status)) return false;
  if (!S_ISREG(status.st_mode)) {
    errno = S_ISDIR(status.st_mode) ? EISDIR : EINVAL;
    return false;
  }
  const size_t size = (size_t)status.st_size;
  const char* data = size ? mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0) : "";
  if (data == MAP_FAILED) return false;
  *mapped = (Bytes){data, size};
  return true;
}

bool map_file(int folder, const char* name, Bytes* mapped) {
  // Opening a pipe would otherwise wait for its writer.
  const int file = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return false;
  const bool is_mapped = map_descriptor(file, mapped);
  close(file);
  return is_mapped;
}

void unmap_file(Bytes mapped) {
  if (mapped.size) munmap((void*)mapped.data, mapped.size);
}

uint32_t checksum(Bytes bytes) {
  return (uint32_t)crc32_z(0, (const Bytef*)bytes.data, bytes.size);
}

static bool write_all(int file, Bytes bytes) {
  for (size_t done = 0; done < bytes.size;) {
    const ssize_t written = write(file, bytes.data + done, bytes.size - done);
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) done += (size_t)written;
  }
  return true;
}

bool replace_file(int folder, const char* name, const Bytes* parts, size_t count) {
  unsigned unique;
  char partial[NAME_MAX + 1];
  if (getentropy(&unique, sizeof unique)) return false;
  snprintf(partial, sizeof partial, "%s.%08x.partial", name, unique);
  const int file = openat(folder, partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  if (file < 0) return false;
  bool is_whole = true;
  for (size_t i = 0; is_whole && i < count; ++i) is_whole = write_all(file, parts[i]);
  is_whole = close(file) == 0 && is_whole && renameat(folder, partial, folder, name) == 0;
  if (!is_whole) unlinkat(folder, partial, 0);
  return is_whole;
}
