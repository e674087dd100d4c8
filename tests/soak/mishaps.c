/* A stand-in for a kernel that fails a listing, or loses a device while devhook is at work.
 * Loaded through /etc/ld.so.preload, it acts only in devhook's own processes. Its orders are in a shared
 * mapping, which still reaches the soak after devhook has changed its root, its user or its descriptors. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* As in mishaps.py. */
enum { IDLE, AT_MOUNT, AT_EXEC, PAUSED, NEVER };
static volatile struct { uint64_t pause, error, device, inode; } *orders;

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

__attribute__((constructor)) static void take_orders(int argc, char **argv) {
    /* A script's path comes after its interpreter and that one's option. */
    for (int i = 0; i < argc && i < 3 && !orders; i++) {
        if (!strstr(argv[i], "/devhook/devhook")) continue;
        int file = open(ORDERS, O_RDWR);
        void *mapped = mmap(NULL, sizeof *orders, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped != MAP_FAILED) orders = mapped;
        close(file);
    }
}

static void pause_if_ordered(uint64_t moment) {
    if (orders && __sync_bool_compare_and_swap(&orders->pause, moment, PAUSED))
        for (int waited = 0; orders->pause == PAUSED && waited < 60000; waited++) usleep(1000);
}

#define PAUSING(moment, name, parameters, ...) \
    int name parameters { \
        pause_if_ordered(moment); \
        return REAL(name)(__VA_ARGS__); \
    }

PAUSING(AT_MOUNT, mount, (const char *from, const char *to, const char *type, unsigned long flags, void *data),
        from, to, type, flags, data)
PAUSING(AT_MOUNT, mknodat, (int at, const char *path, mode_t mode, dev_t node), at, path, mode, node)
/* What a Python built for an old glibc calls for mknodat. */
int __xmknodat(int version, int at, const char *path, mode_t mode, dev_t *node) {
    return mknodat(at, path, mode, *node);
}
/* The wrapper's script starts devhook itself, which is not yet the handover to the runtime. */
#define HANDOVER (strstr(path, "/devhook/devhook") ? NEVER : AT_EXEC)
PAUSING(HANDOVER, execv, (const char *path, char *const argv[]), path, argv)
PAUSING(HANDOVER, execve, (const char *path, char *const argv[], char *const env[]), path, argv, env)

static int listing_fails(int at, const char *path) {
    struct stat found;
    if (!orders || !orders->error || fstatat(at, path, &found, AT_EMPTY_PATH)) return 0;
    if (found.st_dev != orders->device || found.st_ino != orders->inode) return 0;
    errno = orders->error;
    return 1;
}

DIR *opendir(const char *path) { return listing_fails(AT_FDCWD, path) ? NULL : REAL(opendir)(path); }
DIR *fdopendir(int at) { return listing_fails(at, "") ? NULL : REAL(fdopendir)(at); }
