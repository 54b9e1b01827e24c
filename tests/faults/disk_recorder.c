/* Preloaded, this appends each write, sync and change of a directory to the file $DISK_TRACE.
 *
 * A record is four int64 (kind, inode, number, size) and then `size` bytes:
 *   w, d  a write at offset `number`, with its data; d if the descriptor is O_DSYNC
 *   t     a truncation to `number` bytes
 *   s     a finished sync of a file or a directory
 *   f, m  a new file or directory, with its name in the directory `number`
 *   l     a rename's new name, likewise
 *   u     the removal of that name
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static int trace = -1;
static dev_t device;

__attribute__((constructor)) static void start(void) {
  struct stat status;
  int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;
  trace = syscall(SYS_openat, AT_FDCWD, getenv("DISK_TRACE"), flags, 0600);
  if (trace < 0 || fstat(trace, &status)) abort();
  device = status.st_dev;
}

static void record(char kind, int64_t inode, int64_t number, const void *data, size_t size) {
  int64_t head[] = {kind, inode, number, size};
  struct iovec parts[] = {{head, sizeof head}, {(void *)data, size}};
  if (syscall(SYS_writev, trace, parts, 2) != (long)(sizeof head + size)) abort();
}

static void record_file(char kind, int fd, int64_t number, const void *data, size_t size) {
  struct stat status;
  if (fstat(fd, &status) || status.st_dev != device) return;
  if (kind == 'w' && fcntl(fd, F_GETFL) & O_DSYNC) kind = 'd';
  record(kind, status.st_ino, number, data, size);
}

static void record_name(char kind, int at, const char *path) {
  char parent[PATH_MAX], last[PATH_MAX];
  struct stat directory, entry = {0};
  int saved = errno;
  snprintf(parent, sizeof parent, "%s", path);
  snprintf(last, sizeof last, "%s", path);
  fstatat(at, path, &entry, AT_SYMLINK_NOFOLLOW);
  if (!fstatat(at, dirname(parent), &directory, 0) && directory.st_dev == device) {
    const char *name = basename(last);
    record(kind, entry.st_ino, directory.st_ino, name, strlen(name));
  }
  errno = saved;
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset) {
  ssize_t done = syscall(SYS_pwrite64, fd, data, size, offset);
  if (done > 0) record_file('w', fd, offset, data, done);
  return done;
}

ssize_t writev(int fd, const struct iovec *parts, int count) {
  ssize_t done = syscall(SYS_writev, fd, parts, count);
  off_t offset = done > 0 ? lseek(fd, 0, SEEK_CUR) - done : -1;
  for (size_t left = done; offset >= 0 && left; parts++) {
    size_t size = parts->iov_len < left ? parts->iov_len : left;
    record_file('w', fd, offset, parts->iov_base, size);
    offset += size;
    left -= size;
  }
  return done;
}

ssize_t write(int fd, const void *data, size_t size) {
  struct iovec part = {(void *)data, size};
  return writev(fd, &part, 1);
}

int ftruncate(int fd, off_t size) {
  int failed = syscall(SYS_ftruncate, fd, size);
  if (!failed) record_file('t', fd, size, NULL, 0);
  return failed;
}

int fsync(int fd) {
  int failed = syscall(SYS_fsync, fd);
  if (!failed) record_file('s', fd, 0, NULL, 0);
  return failed;
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
  va_end(rest);
  int is_new = flags & O_CREAT && access(path, F_OK);
  int fd = syscall(SYS_openat, AT_FDCWD, path, flags, mode);
  if (fd >= 0 && is_new) record_name('f', AT_FDCWD, path);
  if (fd >= 0 && flags & O_TRUNC) record_file('t', fd, 0, NULL, 0);
  return fd;
}

int mkdir(const char *path, mode_t mode) {
  int failed = syscall(SYS_mkdirat, AT_FDCWD, path, mode);
  if (!failed) record_name('m', AT_FDCWD, path);
  return failed;
}

int rename(const char *from, const char *to) {
  int failed = syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
  if (!failed) {
    record_name('l', AT_FDCWD, to);
    record_name('u', AT_FDCWD, from);
  }
  return failed;
}

int unlinkat(int at, const char *path, int flags) {
  int failed = syscall(SYS_unlinkat, at, path, flags);
  if (!failed) record_name('u', at, path);
  return failed;
}

int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }
int rmdir(const char *path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
int fdatasync(int) __attribute__((alias("fsync")));
int open64(const char *, int, ...) __attribute__((alias("open")));
int ftruncate64(int, off64_t) __attribute__((alias("ftruncate")));
ssize_t pwrite64(int, const void *, size_t, off64_t) __attribute__((alias("pwrite")));
