// A stand-in libnvidia-ml.so.1. The file named by TEST_GPUS has a word of flags for each GPU, read at every call:
// d drives a display, b is busy with a host's pid, q fails the process query, u supports no optional query,
// n has NVLink to others with n, h hangs, w works at 100%, c is filled by another container, r has what a driver reserves.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, UNKNOWN = 999 };
typedef unsigned long long bytes;
typedef long handle;  // the index plus one
struct process { unsigned pid; bytes memory; unsigned gpu_instance, compute_instance; };

static int read_flags(char flags[16][16]) {
    FILE *file = fopen(getenv("TEST_GPUS"), "r");
    int count = 0;
    while (count < 16 && fscanf(file, "%15s", flags[count]) == 1) count++;
    fclose(file);
    return count;
}

static int has(handle gpu, char flag) {
    char flags[16][16];
    read_flags(flags);
    return strchr(flags[gpu - 1], flag) != NULL;
}

static int optional(handle gpu) { return has(gpu, 'u') ? NOT_SUPPORTED : OK; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, getenv("TEST_DRIVER") ?: "550.54"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { char flags[16][16]; *count = read_flags(flags); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *gpu) { *gpu = index + 1; return OK; }
int nvmlDeviceGetUUID(handle gpu, char *text, unsigned size) { sprintf(text, "GPU-%lx0ab", gpu - 1); return OK; }
int nvmlDeviceGetName(handle gpu, char *text, unsigned size) { strcpy(text, "Stand-in 24GB"); return optional(gpu); }
// As on datacentre cards, which have no monitor.
int nvmlDeviceGetDisplayMode(handle gpu, unsigned *mode) { *mode = 1; return optional(gpu); }
int nvmlDeviceGetDisplayActive(handle gpu, unsigned *active) { *active = has(gpu, 'd'); return optional(gpu); }
int nvmlDeviceGetUtilizationRates(handle gpu, unsigned *rates) { rates[0] = 100 * has(gpu, 'w'); return optional(gpu); }

int nvmlDeviceGetMemoryInfo(handle gpu, bytes *memory) {
    while (has(gpu, 'h')) sleep(1);
    memory[0] = 24ULL << 30;
    memory[2] = has(gpu, 'b') ? 2ULL << 30 : has(gpu, 'c') ? 3ULL << 30 : has(gpu, 'r') ? 600ULL << 20 : 0;
    return optional(gpu);
}

int nvmlDeviceGetComputeRunningProcesses_v3(handle gpu, unsigned *count, struct process *found) {
    if (has(gpu, 'q')) return UNKNOWN;
    *count = has(gpu, 'b');
    if (*count && !found) return INSUFFICIENT_SIZE;
    if (*count) found[0] = (struct process){.pid = 4194000, .memory = has(gpu, 'u') ? -1ULL : 2ULL << 30};
    return OK;
}

int nvmlDeviceGetP2PStatus(handle one, handle other, int capability, int *status) {
    *status = capability == 2 && !(has(one, 'n') && has(other, 'n'));
    return optional(one);
}

// Left out, as from an old driver: the compute mode, MPS's processes and the topology.
