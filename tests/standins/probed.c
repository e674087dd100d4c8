/* A stand-in for libibverbs, libcuda, HIP and an NCCL plugin, in which everything happens in host memory.
 *
 * STAND_IN names one way to misbehave, and STAND_IN_AT the function that does. A failing one returns 5.
 * With STAND_IN_LOG, each call of note is a line in that file.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef ibv_get_device_list
#undef ibv_query_port
#undef ibv_reg_mr

#define NOTE(...) dprintf(open(setting("STAND_IN_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0666), __VA_ARGS__)
#define FAILS fails(__func__)

static const char *setting(const char *name)
{
    return getenv(name) ? getenv(name) : "";
}

static int is(const char *way)
{
    return !strcmp(setting("STAND_IN"), way);
}

static void note_file(const char *path)
{
    static char text[8192];
    NOTE("%.*s", (int)read(open(path, O_RDONLY), text, sizeof text), text);
}

static void leave_a_daemon(void)
{
    if (!fork()) {
        setsid();
        if (fork())
            _exit(0);
        for (;;)
            pause();
    }
}

static int fails(const char *function)
{
    if (strcmp(function, *setting("STAND_IN_AT") ? setting("STAND_IN_AT") : "ibv_open_device"))
        return 0;
    if (is("identity")) {
        note_file("/proc/self/status"), note_file("/proc/self/cgroup"), note_file("/proc/self/limits");
        NOTE("Path:\t%s\n", setting("LD_LIBRARY_PATH"));
    }
    if (is("daemon") || is("daemon-and-hang"))
        leave_a_daemon();
    if (is("returns-twice"))
        fork();
    if (is("stops-its-parent"))
        kill(getppid(), SIGSTOP);
    if (is("kills-its-parent"))
        kill(getppid(), SIGKILL);
    if (is("slow"))
        sleep(1);
    if (is("crash"))
        raise(SIGSEGV);
    if (is("exit"))
        exit(0);
    if (is("escape"))
        fputs("\033[2J\ndevhook: forged\xff\n", stderr);
    while (is("flood") || is("flood-the-report"))
        dprintf(is("flood") ? 1 : 3, "%4000d\n", 0);
    while (is("hang") || is("daemon-and-hang")) {
        signal(SIGTERM, SIG_IGN);
        pause();
    }
    if (is("loads") && !dlopen(setting("STAND_IN_LOADS"), RTLD_NOW))
        return fputs(dlerror(), stderr), errno = EIO;
    return is("fail") || is("escape") ? (errno = EIO) : 0;
}

static void copy(void *target, const void *source, size_t size)
{
    memcpy(target, source, size);
    ((char *)target)[7] += is("corrupt");
}

#ifdef HANGS_WHEN_LOADED
__attribute__((constructor)) static void hang(void) { pause(); }
#endif

/* libibverbs */

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *work, struct ibv_send_wr **bad)
{
    copy((void *)work->wr.rdma.remote_addr, (void *)work->sg_list->addr, work->sg_list->length);
    return FAILS;
}

static int poll_cq(struct ibv_cq *queue, int count, struct ibv_wc *done)
{
    done->status = FAILS;
    return 1;
}

static struct ibv_context context = {.ops = {.post_send = post_send, .poll_cq = poll_cq}};
static struct ibv_pd domain;
static struct ibv_cq queue;
static struct ibv_qp pair;
static struct ibv_mr region;

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device devices[256], *list[256];
    DIR *directory = opendir("/sys/class/infiniband");
    struct dirent *entry;
    for (*count = 0; directory && (entry = readdir(directory));)
        if (entry->d_name[0] != '.') {
            list[*count] = &devices[*count];
            strncpy(devices[(*count)++].name, entry->d_name, IBV_SYSFS_NAME_MAX - 1);
        }
    return FAILS ? NULL : list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    context.device = device;
    NOTE("open %s\n", device->name);
    return FAILS ? NULL : &context;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t size, int access)
{
    if (size > 4096)
        NOTE("share %s with %s\n", setting("GPU"), context.device->name);
    return (size > 4096 ? is("dma-buf") || fails("sharing") : FAILS) ? NULL : &region;
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t size, uint64_t at, int fd, int access)
{
    NOTE("dma-buf %d at %lu\n", fd, offset);
    return fails("sharing") ? NULL : &region;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    attributes->phys_port_cnt = 1;
    return FAILS;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *attributes)
{
    ((struct ibv_port_attr *)attributes)->state = FAILS ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return FAILS ? NULL : &domain; }
struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) { return FAILS ? NULL : &pair; }
int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask) { return FAILS; }
const char *ibv_port_state_str(enum ibv_port_state state) { return "down"; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return "a stand-in's error"; }

struct ibv_cq *ibv_create_cq(struct ibv_context *c, int size, void *own, struct ibv_comp_channel *channel, int vector)
{
    return FAILS ? NULL : &queue;
}

/* CUDA and HIP */

static int choose(const char *name, int ordinal)
{
    char number[16];
    snprintf(number, sizeof number, "%d", ordinal);
    setenv("GPU", name ? name : number, 1);
    NOTE("gpu %s of %s\n", setting("GPU"), setting("CUDA_VISIBLE_DEVICES"));
    return 0;
}

int cuInit(int flags) { return FAILS; }
int cuDeviceGet(int *gpu, int ordinal) { return choose(NULL, ordinal) | FAILS; }
int cuDeviceGetByPCIBusId(int *gpu, const char *bdf) { return choose(bdf, 0) | FAILS; }
int cuDevicePrimaryCtxRetain(void) { return FAILS; }
int cuCtxSetCurrent(void) { return FAILS; }
int cuMemAlloc_v2(void **memory, size_t size) { return *memory = malloc(size), FAILS; }
int cuMemcpyHtoD_v2(void *target, void *source, size_t size) { return memcpy(target, source, size), FAILS; }
int cuMemcpyDtoH_v2(void *target, void *source, size_t size) { return copy(target, source, size), FAILS; }
int cuModuleLoadData(void) { return is("no-jit") ? 223 : FAILS; }
int cuModuleGetFunction(void) { return FAILS; }
int cuCtxSynchronize(void) { return FAILS; }
int cuMemGetHandleForAddressRange(int *fd) { return *fd = 77, FAILS; }
int cuGetErrorName(int status, const char **name) { return *name = "STAND_IN_ERROR", 0; }
int cuGetErrorString(int status, const char **text) { return *text = "it was told to fail", 0; }

int cuLaunchKernel(void *kernel, int x, int y, int z, int threads, int ty, int tz, int shared, void *stream,
                   unsigned ***parameters, void *extra)
{
    while (threads--)
        (**parameters)[threads] ^= ~0u;
    return FAILS;
}

int hipInit(int flags) { return FAILS; }
int hipSetDevice(int ordinal) { return choose(NULL, ordinal) | FAILS; }
int hipMalloc(void **memory, size_t size) { return *memory = malloc(size), FAILS; }
int hipMemcpy(void *target, void *source, size_t size, int kind) { return copy(target, source, size), FAILS; }
int hsa_amd_portable_export_dmabuf(void *at, size_t size, int *fd, long *offset) { return *fd = 78, *offset = 64, 0; }
const char *hipGetErrorName(int status) { return "STAND_IN_ERROR"; }
const char *hipGetErrorString(int status) { return "it was told to fail"; }

const char ncclNetPlugin_v9[256];
