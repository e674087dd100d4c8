/* A stand-in for libnvidia-ml.so.1, for the real Python binding to load. It answers from a file of lines:
 *   gpu BUS_ID UUID MILLIWATTS     mig UUID GI CI     process PID BYTES SM_PERCENT     mig-mode     lost     hang
 *   fabric STATE STATUS     joins-after READINGS
 * All but hang belong to the gpu before them. */
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum { OK, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL, NOT_LOADED = 9, LOST = 15, MAX = 16 };

struct process { unsigned pid; unsigned long long bytes; unsigned gi, ci; };
struct sample { unsigned pid; unsigned long long time; unsigned sm, memory, encoder, decoder; };
struct pci { char legacy[16]; unsigned numbers[5]; char bus_id[32]; };
struct fabric { unsigned char cluster[16]; unsigned status, clique; unsigned char state; };
struct device {
    char bus_id[32], uuid[96];
    unsigned milliwatts, gi, ci, lost, mig_mode, fabric_state, fabric_status, joins_after,
        mig_count, process_count, sm[MAX];
    struct process processes[MAX];
    struct device *migs;
};
static struct device gpus[MAX], migs[MAX][MAX];
static unsigned gpu_count;

int nvmlInitWithFlags(unsigned flags)
{
    FILE *file = fopen("/run/stand-in-nvml", "r");
    struct device *gpu = gpus;
    char word[16];
    int fields = 0;

    if (!file)
        return NOT_LOADED;
    while (fields >= 0 && fscanf(file, "%15s", word) == 1) {
        if (!strcmp(word, "gpu")) {
            gpu = &gpus[gpu_count];
            gpu->migs = migs[gpu_count++];
            fields = fscanf(file, "%31s %95s %u", gpu->bus_id, gpu->uuid, &gpu->milliwatts);
        } else if (!strcmp(word, "mig")) {
            struct device *mig = &gpu->migs[gpu->mig_count++];
            fields = fscanf(file, "%95s %u %u", mig->uuid, &mig->gi, &mig->ci);
        } else if (!strcmp(word, "process")) {
            unsigned n = gpu->process_count++;
            fields = fscanf(file, "%u %llu %u", &gpu->processes[n].pid, &gpu->processes[n].bytes, &gpu->sm[n]);
        } else if (!strcmp(word, "fabric")) {
            fields = fscanf(file, "%u %u", &gpu->fabric_state, &gpu->fabric_status);
        } else if (!strcmp(word, "joins-after")) {
            fields = fscanf(file, "%u", &gpu->joins_after);
        } else if (!strcmp(word, "mig-mode")) {
            gpu->mig_mode = 1;
        } else if (!strcmp(word, "lost")) {
            gpu->lost = 1;
        } else if (!strcmp(word, "hang")) {
            pause();
        }
    }
    return fclose(file);
}

const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = gpu_count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned n, struct device **d) { *d = &gpus[n]; return gpus[n].lost ? LOST : OK; }
int nvmlDeviceGetPciInfo_v3(struct device *d, struct pci *pci) { strcpy(pci->bus_id, d->bus_id); return OK; }
int nvmlDeviceGetUUID(struct device *d, char *uuid, unsigned size) { snprintf(uuid, size, "%s", d->uuid); return OK; }
int nvmlDeviceGetPowerUsage(struct device *d, unsigned *milliwatts) { *milliwatts = d->milliwatts; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(struct device *d, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(struct device *d, unsigned *id) { *id = d->gi; return OK; }
int nvmlDeviceGetComputeInstanceId(struct device *d, unsigned *id) { *id = d->ci; return OK; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(struct device *d, unsigned *count, void *out) { *count = 0; return OK; }

int nvmlDeviceGetGpuFabricInfo(struct device *d, struct fabric *info)
{
    if (d->joins_after && !--d->joins_after)
        d->fabric_state = 3;
    *info = (struct fabric){.status = d->fabric_status, .state = d->fabric_state};
    return d->fabric_state ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigMode(struct device *d, unsigned *current, unsigned *pending)
{
    *current = *pending = 1;
    return d->mig_mode || d->mig_count ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(struct device *d, unsigned n, struct device **mig)
{
    *mig = &d->migs[n];
    return n < d->mig_count ? OK : NOT_FOUND;
}

int nvmlDeviceGetComputeRunningProcesses_v3(struct device *d, unsigned *count, struct process *out)
{
    unsigned room = *count;

    *count = d->process_count;
    if (room < *count)
        return TOO_SMALL;
    for (unsigned n = 0; n < *count; n++)
        out[n] = d->processes[n];
    return OK;
}

/* As in the real library, only processes that were active have a sample. */
int nvmlDeviceGetProcessUtilization(struct device *d, struct sample *out, unsigned *count, unsigned long long since)
{
    struct timeval now;

    gettimeofday(&now, NULL);
    *count = 0;
    for (unsigned n = 0; n < d->process_count; n++) {
        if (d->sm[n] && out)
            out[*count] = (struct sample){d->processes[n].pid, now.tv_sec * 1000000ULL, d->sm[n]};
        *count += d->sm[n] > 0;
    }
    return d->mig_count ? NOT_SUPPORTED : !*count ? NOT_FOUND : out ? OK : TOO_SMALL;
}
