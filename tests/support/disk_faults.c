/* An LD_PRELOAD library that injects disk faults into the files named trioflux.db*.
 *
 * SNAPSHOT_ON_SYNC=1   each sync copies FILE to FILE.synced, which is what a power cut leaves
 * KILL_AT_WRITE=N      SIGKILL before the Nth write to the file whose name ends in KILL_FILE
 * SYNC_DELAY_MS=N      each sync takes N ms longer
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int get_store_path(int fd, char *path) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = 0;
    return strstr(path, "/trioflux.db") != NULL;
}

static int has_suffix(const char *text, const char *suffix) {
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && !strcmp(text + length - suffix_length, suffix);
}

/* Reads through `fd`, because closing another descriptor would release SQLite's locks. */
static void write_snapshot(int fd, const char *path) {
    char partial_path[PATH_MAX + 16], synced_path[PATH_MAX + 16], buffer[65536];
    snprintf(partial_path, sizeof partial_path, "%s.partial", path);
    snprintf(synced_path, sizeof synced_path, "%s.synced", path);
    int output = open(partial_path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    ssize_t count;
    for (off_t offset = 0; (count = pread(fd, buffer, sizeof buffer, offset)) > 0; offset += count)
        if (write(output, buffer, count) != count) abort();
    if (count < 0 || close(output) || rename(partial_path, synced_path)) abort();
}

static int run_sync(const char *name, int fd) {
    char path[PATH_MAX];
    if (get_store_path(fd, path)) {
        if (getenv("SYNC_DELAY_MS")) usleep(1000 * atoi(getenv("SYNC_DELAY_MS")));
        if (getenv("SNAPSHOT_ON_SYNC")) write_snapshot(fd, path);
    }
    return ((int (*)(int))dlsym(RTLD_NEXT, name))(fd);
}

int fsync(int fd) { return run_sync("fsync", fd); }

int fdatasync(int fd) { return run_sync("fdatasync", fd); }

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    static int write_count;
    char path[PATH_MAX];
    const char *kill_at = getenv("KILL_AT_WRITE");
    if (kill_at && get_store_path(fd, path) && has_suffix(path, getenv("KILL_FILE")))
        if (++write_count == atoi(kill_at)) kill(getpid(), SIGKILL);
    ssize_t (*next)(int, const void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pwrite64");
    return next(fd, data, size, offset);
}
