/* Preloaded, this makes every synchronous write take 5 ms longer, as on a slow disk. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

static void wait_for_disk(void) { usleep(5000); }

int fsync(int fd) {
  wait_for_disk();
  return syscall(SYS_fsync, fd);
}

int fdatasync(int fd) {
  wait_for_disk();
  return syscall(SYS_fdatasync, fd);
}

/* LMDB's second sync is no call of its own: it writes its root to an O_DSYNC descriptor. */
ssize_t pwrite(int fd, const void *data, size_t size, off_t offset) {
  if (fcntl(fd, F_GETFL) & O_DSYNC) wait_for_disk();
  return syscall(SYS_pwrite64, fd, data, size, offset);
}

ssize_t pwrite64(int, const void *, size_t, off64_t) __attribute__((alias("pwrite")));
