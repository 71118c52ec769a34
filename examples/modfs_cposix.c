/* cposix:// for modfs and TensorFlow: this machine's files, so that cposix:///tmp/a is /tmp/a.
 *
 * The first half is all that TensorFlow calls, and is a whole plugin by itself: compile with
 * -DWITHOUT_EXTENSION to see. The second half is the extension, which tells modfs what the store
 * guarantees and lets it write atomically, exclusively and conditionally.
 */
#define _GNU_SOURCE

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "modfs.h"

#define SCHEME "cposix"
#define UNUSED __attribute__((unused))

enum { COPY_SIZE = 128 * 1024, WRITEBACK_SIZE = 8 * 1024 * 1024, MAX_LINKS = 40 };

/* ---- Helpers ------------------------------------------------------------------------------- */

/* Returns whether a system call succeeded, and reports its errno if not. */
static bool check(bool succeeded, const char* call, TF_Status* status) {
  if (!succeeded) TF_SetStatusFromIOError(status, errno, call);
  return succeeded;
}

/* Running out of memory for a few bytes is not worth an error path in every function. */
static void* must(void* allocated) {
  if (!allocated) abort();
  return allocated;
}

static void* duplicate(const void* value, size_t size) {
  return memcpy(must(malloc(size)), value, size);
}

/* Returns the path of a name in the directory that holds another path. The caller frees it. */
static char* beside(const char* path, const char* name) {
  const char* slash = strrchr(path, '/');
  int directory_length = slash ? slash + 1 - path : 0;
  char* result = must(malloc(directory_length + strlen(name) + 1));
  sprintf(result, "%.*s%s", directory_length, path, name);
  return result;
}

/* Opens a file that is not a directory, and describes it. Returns -1 on failure. */
static int open_to_read(const char* path, struct stat* found, TF_Status* status) {
  int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A pipe would wait for a writer. */
  if (!check(fd >= 0, "open", status)) return -1;
  if (check(fstat(fd, found) == 0, "fstat", status)) {
    if (!S_ISDIR(found->st_mode)) return fd;
    TF_SetStatusFromIOError(status, EISDIR, "open");
  }
  close(fd);
  return -1;
}

static bool write_all(int fd, const char* data, size_t size, TF_Status* status) {
  while (size > 0) {
    ssize_t count = write(fd, data, size);
    if (!check(count >= 0, "write", status)) return false;
    data += count;
    size -= count;
  }
  return true;
}

/* The kernel dates files by a coarse clock, so two versions of one could get the same date. */
static void stamp(int fd) {
  struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}};
  clock_gettime(CLOCK_REALTIME, &times[1]);
  futimens(fd, times); /* Some mounts keep their own dates. */
}

static TF_FileStatistics statistics_of(const struct stat* found) {
  return (TF_FileStatistics){
      .length = found->st_size,
      .mtime_nsec = found->st_mtim.tv_sec * INT64_C(1000000000) + found->st_mtim.tv_nsec,
      .is_directory = S_ISDIR(found->st_mode),
  };
}

/* ---- Reading ------------------------------------------------------------------------------- */

typedef struct {
  int fd;
  struct stat opened;
} Reader;

static void reader_open(UNUSED const TF_Filesystem* fs, const char* path,
                        TF_RandomAccessFile* file, TF_Status* status) {
  Reader reader;
  reader.fd = open_to_read(path, &reader.opened, status);
  if (reader.fd >= 0) file->plugin_file = duplicate(&reader, sizeof reader);
}

static int64_t reader_read(const TF_RandomAccessFile* file, uint64_t offset, size_t size,
                           char* buffer, TF_Status* status) {
  const Reader* reader = file->plugin_file;
  size_t done = 0;
  while (done < size) {
    ssize_t count = pread(reader->fd, buffer + done, size - done, offset + done);
    if (!check(count >= 0, "pread", status)) return -1;
    if (count == 0) {
      TF_SetStatus(status, TF_OUT_OF_RANGE, "the file ends here");
      break;
    }
    done += count;
  }
  return done;
}

static void reader_cleanup(TF_RandomAccessFile* file) {
  Reader* reader = file->plugin_file;
  close(reader->fd);
  free(reader);
}

/* ---- Mapping ------------------------------------------------------------------------------- */

typedef struct {
  void* data;
  size_t length;
} Region;

static void region_open(UNUSED const TF_Filesystem* fs, const char* path,
                        TF_ReadOnlyMemoryRegion* region, TF_Status* status) {
  struct stat found;
  int fd = open_to_read(path, &found, status);
  if (fd < 0) return;
  if (found.st_size == 0) {
    TF_SetStatus(status, TF_INVALID_ARGUMENT, "an empty file cannot be mapped");
  } else {
    Region mapped = {mmap(NULL, found.st_size, PROT_READ, MAP_PRIVATE, fd, 0), found.st_size};
    if (check(mapped.data != MAP_FAILED, "mmap", status))
      region->plugin_memory_region = duplicate(&mapped, sizeof mapped);
  }
  close(fd);
}

static const void* region_data(const TF_ReadOnlyMemoryRegion* region) {
  return ((const Region*)region->plugin_memory_region)->data;
}

static uint64_t region_length(const TF_ReadOnlyMemoryRegion* region) {
  return ((const Region*)region->plugin_memory_region)->length;
}

static void region_cleanup(TF_ReadOnlyMemoryRegion* region) {
  Region* mapped = region->plugin_memory_region;
  munmap(mapped->data, mapped->length);
  free(mapped);
}

/* ---- Writing ------------------------------------------------------------------------------- */

typedef struct {
  int fd; /* -1 once closed. */
  /* The rest is set only by the extension's begin. */
  char *path, *staging, *if_version;
  bool exclusive, durable, through_link;
  size_t waiting; /* Bytes that the disk has not been asked to start on. */
} Writer;

static bool open_to_write(const char* path, int flags, TF_WritableFile* file, TF_Status* status) {
  Writer writer = {.fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666)};
  if (!check(writer.fd >= 0, "open", status)) return false;
  file->plugin_file = duplicate(&writer, sizeof writer);
  return true;
}

static void writer_open(UNUSED const TF_Filesystem* fs, const char* path, TF_WritableFile* file,
                        TF_Status* status) {
  open_to_write(path, O_TRUNC, file, status);
}

static void writer_open_to_append(UNUSED const TF_Filesystem* fs, const char* path,
                                  TF_WritableFile* file, TF_Status* status) {
  open_to_write(path, O_APPEND, file, status);
}

static void writer_append(const TF_WritableFile* file, const char* data, size_t size,
                          TF_Status* status) {
  Writer* writer = file->plugin_file;
  if (!write_all(writer->fd, data, size, status)) return;
  /* A disk that works while the rest is written leaves little for fsync to wait for. */
  if (writer->durable && (writer->waiting += size) >= WRITEBACK_SIZE) {
    sync_file_range(writer->fd, 0, 0, SYNC_FILE_RANGE_WRITE);
    writer->waiting = 0;
  }
}

static int64_t writer_tell(const TF_WritableFile* file, TF_Status* status) {
  off_t end = lseek(((Writer*)file->plugin_file)->fd, 0, SEEK_END);
  check(end >= 0, "lseek", status);
  return end;
}

static void writer_sync(const TF_WritableFile* file, TF_Status* status) {
  check(fsync(((Writer*)file->plugin_file)->fd) == 0, "fsync", status);
}

/* A network mount may report a full disk only now. */
static bool close_descriptor(Writer* writer, TF_Status* status) {
  int fd = writer->fd;
  writer->fd = -1;
  return check(close(fd) == 0, "close", status);
}

static void writer_close(const TF_WritableFile* file, TF_Status* status) {
  Writer* writer = file->plugin_file;
  stamp(writer->fd);
  close_descriptor(writer, status);
}

static void writer_cleanup(TF_WritableFile* file) {
  Writer* writer = file->plugin_file;
  if (writer->fd >= 0) close(writer->fd);
  free(writer->path);
  free(writer->staging);
  free(writer->if_version);
  free(writer);
}

/* ---- The filesystem ------------------------------------------------------------------------ */

/* A store with a connection would keep it in fs->plugin_filesystem. */
static void fs_init(UNUSED TF_Filesystem* fs, UNUSED TF_Status* status) {}
static void fs_cleanup(UNUSED TF_Filesystem* fs) {}

static void fs_stat(UNUSED const TF_Filesystem* fs, const char* path, TF_FileStatistics* result,
                    TF_Status* status) {
  struct stat found;
  if (check(stat(path, &found) == 0, "stat", status)) *result = statistics_of(&found);
}

static void fs_path_exists(UNUSED const TF_Filesystem* fs, const char* path, TF_Status* status) {
  check(access(path, F_OK) == 0, "access", status);
}

static void fs_create_dir(UNUSED const TF_Filesystem* fs, const char* path, TF_Status* status) {
  check(mkdir(path, 0777) == 0, "mkdir", status);
}

static void fs_delete_file(UNUSED const TF_Filesystem* fs, const char* path, TF_Status* status) {
  check(unlink(path) == 0, "unlink", status);
}

static void fs_delete_dir(UNUSED const TF_Filesystem* fs, const char* path, TF_Status* status) {
  check(rmdir(path) == 0, "rmdir", status);
}

static void fs_rename_file(UNUSED const TF_Filesystem* fs, const char* source,
                           const char* destination, TF_Status* status) {
  check(rename(source, destination) == 0, "rename", status);
}

/* A copy of any size takes one buffer of 128 KiB. */
static bool copy_content(int from, int to, TF_Status* status) {
  char* buffer = must(malloc(COPY_SIZE));
  ssize_t count;
  do count = read(from, buffer, COPY_SIZE);
  while (check(count >= 0, "read", status) && count > 0 && write_all(to, buffer, count, status));
  free(buffer);
  return count == 0;
}

/* Copies beside the destination and then renames, so that a failure changes nothing. */
static void fs_copy_file(UNUSED const TF_Filesystem* fs, const char* source,
                         const char* destination, TF_Status* status) {
  struct stat found;
  int from = open_to_read(source, &found, status);
  if (from < 0) return;
  uint64_t random = 0;
  getentropy(&random, sizeof random);
  char name[sizeof ".modfs-0123456789abcdef.tmp"];
  sprintf(name, ".modfs-%016" PRIx64 ".tmp", random);
  char* staging = beside(destination, name);

  Writer to = {.fd = open(staging, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)};
  if (check(to.fd >= 0, "open", status)) {
    bool is_whole = copy_content(from, to.fd, status);
    stamp(to.fd);
    if (!(close_descriptor(&to, status) && is_whole &&
          check(rename(staging, destination) == 0, "rename", status)))
      unlink(staging);
  }
  free(staging);
  close(from);
}

static int is_child(const struct dirent* entry) {
  return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int fs_get_children(UNUSED const TF_Filesystem* fs, const char* path, char*** names,
                           TF_Status* status) {
  struct dirent** found;
  int count = scandir(path, &found, is_child, NULL);
  if (!check(count >= 0, "scandir", status)) return -1;
  *names = must(calloc(count + 1, sizeof **names));
  for (int i = 0; i < count; i++) {
    (*names)[i] = must(strdup(found[i]->d_name));
    free(found[i]);
  }
  free(found);
  return count;
}

/* Each host has defaults for the slots that are left out. */
void TF_InitPlugin(TF_FilesystemPluginInfo* info) {
  TF_FilesystemOps filesystem = {
      .init = fs_init,
      .cleanup = fs_cleanup,
      .new_random_access_file = reader_open,
      .new_writable_file = writer_open,
      .new_appendable_file = writer_open_to_append,
      .new_read_only_memory_region_from_file = region_open,
      .create_dir = fs_create_dir,
      .delete_file = fs_delete_file,
      .delete_dir = fs_delete_dir,
      .rename_file = fs_rename_file,
      .copy_file = fs_copy_file,
      .path_exists = fs_path_exists,
      .stat = fs_stat,
      .get_children = fs_get_children,
  };
  TF_RandomAccessFileOps reader = {.cleanup = reader_cleanup, .read = reader_read};
  TF_WritableFileOps writer = {
      .cleanup = writer_cleanup,
      .append = writer_append,
      .tell = writer_tell,
      .sync = writer_sync,
      .close = writer_close,
  };
  TF_ReadOnlyMemoryRegionOps region = {
      .cleanup = region_cleanup,
      .data = region_data,
      .length = region_length,
  };
  TF_FilesystemPluginOps ops = {
      .scheme = must(strdup(SCHEME)),
      .filesystem_ops = duplicate(&filesystem, sizeof filesystem),
      .random_access_file_ops = duplicate(&reader, sizeof reader),
      .writable_file_ops = duplicate(&writer, sizeof writer),
      .read_only_memory_region_ops = duplicate(&region, sizeof region),
  };
  TF_SetFilesystemVersionMetadata(&ops);
  *info = (TF_FilesystemPluginInfo){
      .num_schemes = 1,
      .ops = duplicate(&ops, sizeof ops),
      .plugin_memory_allocate = malloc,
      .plugin_memory_free = free,
  };
}

#ifndef WITHOUT_EXTENSION

/* ---- The extension: versions and listings -------------------------------------------------- */

static modfs_stat describe(const struct stat* found) {
  modfs_stat result = {statistics_of(found), found->st_dev, found->st_ino, ""};
  snprintf(result.version, sizeof result.version, "%" PRIx64 "-%" PRIx64 "-%" PRIx64, result.inode,
           result.base.mtime_nsec, result.base.length);
  return result;
}

static void stat_path(UNUSED const TF_Filesystem* fs, const char* path, modfs_stat* result,
                      TF_Status* status) {
  struct stat found;
  if (check(stat(path, &found) == 0, "stat", status)) *result = describe(&found);
}

static void stat_file(const TF_RandomAccessFile* file, modfs_stat* result,
                      UNUSED TF_Status* status) {
  *result = describe(&((const Reader*)file->plugin_file)->opened);
}

static modfs_entry entry_for(int directory, const struct dirent* found) {
  const char* name = found->d_name;
  modfs_entry entry = {must(strdup(name)), found->d_type == DT_DIR, found->d_type == DT_LNK};
  struct stat more;
  if (found->d_type == DT_UNKNOWN && fstatat(directory, name, &more, AT_SYMLINK_NOFOLLOW) == 0) {
    entry.is_directory = S_ISDIR(more.st_mode);
    entry.is_link = S_ISLNK(more.st_mode);
  }
  if (entry.is_link && fstatat(directory, name, &more, 0) == 0)
    entry.is_directory = S_ISDIR(more.st_mode);
  return entry;
}

static int list(UNUSED const TF_Filesystem* fs, const char* path, modfs_entry** entries,
                TF_Status* status) {
  int directory = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
  if (!check(directory >= 0, "open", status)) return -1;
  struct dirent** found;
  int count = scandirat(directory, ".", &found, is_child, NULL);
  if (check(count >= 0, "scandir", status)) {
    *entries = must(calloc(count + 1, sizeof **entries));
    for (int i = 0; i < count; i++) {
      (*entries)[i] = entry_for(directory, found[i]);
      free(found[i]);
    }
    free(found);
  }
  close(directory);
  return count;
}

/* ---- The extension: changing one version --------------------------------------------------- */

static bool is_version(const struct stat* found, const char* version, TF_Status* status) {
  if (strcmp(describe(found).version, version) == 0) return true;
  TF_SetStatusFromIOError(status, ESTALE, "the file has another version");
  return false;
}

/* Renames a replacement over one version of a file. Without a replacement, deletes that version.
 * Rivals lock the very file that has the version, so the second finds that the name has moved on. */
static void change_version(const char* path, const char* version, const char* replacement,
                           TF_Status* status) {
  struct stat found;
  int fd = open_to_read(path, &found, status);
  if (fd < 0) return;
  if (is_version(&found, version, status) && check(flock(fd, LOCK_EX) == 0, "flock", status)) {
    if (check(stat(path, &found) == 0, "stat", status) && is_version(&found, version, status)) {
      if (replacement) check(rename(replacement, path) == 0, "rename", status);
      else check(unlink(path) == 0, "unlink", status);
    }
    flock(fd, LOCK_UN); /* Closing is not enough if another thread has forked meanwhile. */
  }
  close(fd);
}

static void delete_version(UNUSED const TF_Filesystem* fs, const char* path, const char* version,
                           TF_Status* status) {
  change_version(path, version, NULL, status);
}

/* ---- The extension: only a commit publishes ------------------------------------------------ */

static void sync_path(UNUSED const TF_Filesystem* fs, const char* path, TF_Status* status) {
  int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (!check(fd >= 0, "open", status)) return;
  /* Some mounts cannot sync a directory, because their server keeps the names. */
  check(fsync(fd) == 0 || errno == EINVAL, "fsync", status);
  close(fd);
}

/* Returns where a path's links lead. Unlike realpath, it needs nothing to be there yet. */
static char* follow_links(const char* path) {
  char *name = must(strdup(path)), target[PATH_MAX];
  for (int count = 0; count < MAX_LINKS; count++) {
    ssize_t length = readlink(name, target, sizeof target - 1);
    if (length < 0) break;
    target[length] = '\0';
    char* next = beside(target[0] == '/' ? "" : name, target);
    free(name);
    name = next;
  }
  return name;
}

static void begin(UNUSED const TF_Filesystem* fs, const char* path,
                  const modfs_write_options* options, TF_WritableFile* file, TF_Status* status) {
  struct stat old;
  bool exists = stat(path, &old) == 0;
  if (!check(exists || errno != ELOOP, "stat", status)) return;
  /* A plain write changes a link's target. A condition is about the name itself. */
  char* name = options->exclusive || options->if_version ? must(strdup(path)) : follow_links(path);
  char* staging = beside(name, basename(options->staging));
  if (exists && S_ISDIR(old.st_mode)) {
    TF_SetStatusFromIOError(status, EISDIR, "open");
  } else if (exists && !S_ISREG(old.st_mode)) {
    TF_SetStatus(status, TF_FAILED_PRECONDITION, "a device or a pipe cannot be replaced");
  } else if (open_to_write(staging, O_EXCL, file, status)) {
    Writer* writer = file->plugin_file;
    writer->path = must(strdup(name));
    writer->staging = must(strdup(staging));
    writer->through_link = strcmp(name, path) != 0;
    writer->if_version = options->if_version ? must(strdup(options->if_version)) : NULL;
    writer->exclusive = options->exclusive;
    writer->durable = options->durable;
    if (exists) fchmod(writer->fd, old.st_mode & 0777); /* A private file stays private. */
  }
  free(staging);
  free(name);
}

static void commit(const TF_WritableFile* file, TF_Status* status) {
  Writer* writer = file->plugin_file;
  stamp(writer->fd);
  if (writer->durable && !check(fsync(writer->fd) == 0, "fsync", status)) return;
  if (!close_descriptor(writer, status)) return;
  if (writer->if_version) {
    change_version(writer->path, writer->if_version, writer->staging, status);
  } else if (writer->exclusive) { /* Unlike rename, link refuses a name that is taken. */
    if (check(link(writer->staging, writer->path) == 0, "link", status)) unlink(writer->staging);
  } else if (check(rename(writer->staging, writer->path) == 0, "rename", status) &&
             writer->durable && writer->through_link) {
    char* directory = beside(writer->path, "."); /* modfs syncs only the link's. */
    sync_path(NULL, directory, status);
    free(directory);
  }
}

static void discard(const TF_WritableFile* file, TF_Status* status) {
  const Writer* writer = file->plugin_file;
  check(unlink(writer->staging) == 0 || errno == ENOENT || errno == ENOTDIR, "unlink", status);
}

const modfs_extension* modfs_get_extension(UNUSED const char* scheme, int version) {
  static const modfs_extension extension = {
      .size = sizeof extension,
      .capabilities = MODFS_WRITE | MODFS_ATOMIC_REPLACE | MODFS_EXCLUSIVE_CREATE | MODFS_APPEND |
                      MODFS_ATOMIC_RENAME | MODFS_MEMORY_MAP | MODFS_PINNED_READ |
                      MODFS_CROSS_PROCESS | MODFS_FORK_SAFE | MODFS_CONDITIONAL_REPLACE |
                      MODFS_CONDITIONAL_DELETE,
      .stat = stat_path,
      .stat_file = stat_file,
      .list = list,
      .begin = begin,
      .commit = commit,
      .abort = discard,
      .delete_version = delete_version,
      .sync_path = sync_path,
  };
  return version >= MODFS_EXTENSION_VERSION ? &extension : NULL;
}

#endif /* WITHOUT_EXTENSION */
