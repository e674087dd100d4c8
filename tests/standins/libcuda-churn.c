/* A stand-in for libcuda.so.1 that does on the CPU what tests/gpu/inside/churn.ptx does. It compiles nothing.
 * With -DWRONG=1, its last result is off by one. */
#include <glob.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "libcuda.c"

#ifndef WRONG
#define WRONG 0
#endif

enum { OK, INVALID_VALUE, NO_DEVICE = 100, INVALID_IMAGE = 200, NOT_FOUND = 500, INPUT_PTX = 1 };

static char cubin[] = "\177ELF stand-in";
static glob_t gpus;

int cuGetErrorName(int status, const char **name) { *name = "stand-in error"; return OK; }
int cuInit(unsigned flags) { return glob("/dev/nvidia[0-9]*", 0, NULL, &gpus) ? NO_DEVICE : OK; }
int cuDeviceGetCount(int *count) { *count = gpus.gl_pathc; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &gpus; return OK; }
int cuCtxSetCurrent(void *context) { return context == &gpus ? OK : INVALID_VALUE; }
int cuCtxSynchronize(void) { return OK; }
int cuMemAlloc_v2(uint64_t *memory, size_t size) { *memory = (uintptr_t)malloc(size); return OK; }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) { memcpy(to, (void *)from, size); return OK; }
int cuLinkCreate_v2(unsigned count, int *options, void **values, void **state) { *state = cubin; return OK; }
int cuLinkComplete(void *state, void **image, size_t *size) { *image = state; *size = sizeof cubin; return OK; }

int cuLinkAddData_v2(void *state, int type, char *data, size_t size, const char *name, unsigned count,
                     int *options, void **values)
{
    return state == cubin && type == INPUT_PTX && size == strlen(data) + 1 ? OK : INVALID_VALUE;
}

int cuModuleLoadData(void **module, const char *image)
{
    *module = cubin;
    return !strcmp(image, cubin) || strstr(image, ".entry churn(") ? OK : INVALID_IMAGE;
}

int cuModuleGetFunction(void **function, void *module, const char *name)
{
    *function = module;
    return module == cubin && !strcmp(name, "churn") ? OK : NOT_FOUND;
}

int cuLaunchKernel(void *function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **parameters,
                   void **extra)
{
    uint32_t *results = *(uint32_t **)parameters[0], rounds = *(uint32_t *)parameters[1];

    if (function != cubin || grid_y * grid_z * block_y * block_z != 1 || shared || stream || extra)
        return INVALID_VALUE;
    /* A load's results are never read, and would take a CPU minutes. */
    if (rounds > 1000)
        return usleep(20000);
    for (uint32_t index = 0; index < blocks * threads; index++) {
        results[index] = index;
        for (uint32_t round = 0; round < rounds; round++)
            results[index] = results[index] * 1664525 + 1013904223;
    }
    results[blocks * threads - 1] += WRONG;
    return OK;
}
