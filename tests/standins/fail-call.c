/* Stands in for failing hardware: fail-call NTH LOG PROGRAM [ARGUMENT...]
 *
 * Runs the program, and fails with EIO the NTH open, read, listing, readlink or stat that devhook makes.
 * strace counts each process by itself, and so never reaches the calls of the hook's children.
 * Each call gets a line in LOG: its kind and its path.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* `path` is the argument that holds one, or -1 where the first argument is a descriptor. */
static const struct call { int number, path; const char *kind; } CALLS[] = {
    {SYS_openat, 1, "open"},        {SYS_read, -1, "read"},      {SYS_pread64, -1, "read"},
    {SYS_getdents64, -1, "list"},   {SYS_newfstatat, 1, "stat"}, {SYS_readlinkat, 1, "readlink"},
#ifdef SYS_readlink
    {SYS_readlink, 0, "readlink"},
#endif
};
#define COUNT (sizeof CALLS / sizeof *CALLS)

static _Atomic int listener = -1;
static long nth;
static FILE *calls;

static void read_proc(int pid, const char *name, off_t offset, char *text, size_t size) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    int fd = open(path, O_RDONLY);
    ssize_t length = pread(fd, text, size - 1, offset);
    text[length > 0 ? length : 0] = 0;
    close(fd);
}

static int fails(const struct seccomp_notif *request) {
    char name[32], link[64], path[PATH_MAX] = "";
    read_proc(request->pid, "comm", 0, name, sizeof name);
    if (strncmp(name, "devhook", 7))
        return 0;
    const struct call *call = CALLS;
    while (call->number != request->data.nr)
        call++;
    if (call->path >= 0)
        read_proc(request->pid, "mem", request->data.args[call->path], path, sizeof path);
    if (!*path) {
        if (call->number == SYS_newfstatat)
            return 0; /* fstat, which asks no device. */
        snprintf(link, sizeof link, "/proc/%d/fd/%d", request->pid, (int)request->data.args[0]);
        ssize_t length = readlink(link, path, sizeof path - 1);
        path[length > 0 ? length : 0] = 0;
    }
    fprintf(calls, "%s %s\n", call->kind, path);
    fflush(calls);
    return --nth == 0;
}

static void *supervise(void *unused) {
    while (listener < 0)
        usleep(100);
    for (;;) {
        struct seccomp_notif request = {0};
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request))
            continue;
        struct seccomp_notif_resp answer = {.id = request.id};
        if (fails(&request))
            answer.error = -EIO;
        else
            answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    return unused;
}

int main(int argc, char **argv) {
    struct sock_filter code[COUNT + 3] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    for (size_t n = 0; n < COUNT; n++)
        code[n + 1] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, CALLS[n].number, COUNT - n, 0);
    code[COUNT + 1] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    code[COUNT + 2] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    struct sock_fprog filter = {COUNT + 3, code};
    pthread_t thread;
    int status;

    if (argc < 4 || !(calls = fopen(argv[2], "we")))
        return 125;
    nth = atol(argv[1]);
    /* The thread comes first, so that the filter does not apply to it. */
    pthread_create(&thread, NULL, supervise, NULL);
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
    if (listener < 0)
        return perror("seccomp"), 125;
    if (!fork())
        _exit(execv(argv[3], argv + 3) ? 126 : 0);
    wait(&status);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
