/* Stands in for the driver's libnvidia-ml.so.1, under the real Python bindings.
 *
 * It answers from the file $FAKE_DRIVER/$SLURMD_NODENAME, or $FAKE_DRIVER/default off Slurm, which holds one line:
 *   COUNT MAJOR MINOR MEMORY_MIB FABRIC NVLINK FAULT NAME
 * NVLINK is the size of the runs of GPUs that NVLink joins, or 0 if the driver is not to say.
 * Further lines, one for each GPU, give what is nearest to it, as two hexadecimal masks:
 *   CPUS MEMORY_NODES
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };

static int count, major, minor, fabric, nvlink;
static unsigned long long memory_mib;
static char fault[32], name[96];
enum { MOST_GPUS = 16, MOST_DIGITS = 256 };
static char near_cpus[MOST_GPUS][MOST_DIGITS + 1], near_nodes[MOST_GPUS][MOST_DIGITS + 1];

static int fails_by(const char *kind) { return strcmp(fault, kind) == 0; }

int nvmlInitWithFlags(unsigned flags) {
    char path[4096];
    const char *node = getenv("SLURMD_NODENAME");
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_DRIVER"), node ? node : "default");
    FILE *answers = fopen(path, "r");
    if (!answers) return DRIVER_NOT_LOADED;
    int read = fscanf(answers, "%d %d %d %llu %d %d %31s %95[^\n]",
                      &count, &major, &minor, &memory_mib, &fabric, &nvlink, fault, name);
    for (int gpu = 0; gpu < MOST_GPUS; gpu++)
        if (fscanf(answers, "%256s %256s", near_cpus[gpu], near_nodes[gpu]) != 2) *near_cpus[gpu] = *near_nodes[gpu] = 0;
    fclose(answers);
    if (fails_by("hang")) sleep(60);
    return read == 8 ? SUCCESS : DRIVER_NOT_LOADED;
}

int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return SUCCESS; }
int nvmlDeviceGetUUID(size_t device, char *out, unsigned size) { snprintf(out, size, "GPU-%zu0", device); return SUCCESS; }
int nvmlDeviceGetCudaComputeCapability(size_t device, int *a, int *b) { *a = major; *b = minor; return SUCCESS; }

int nvmlDeviceGetMemoryInfo(size_t device, unsigned long long *total) {
    *total = memory_mib << (fails_by("last-halved") && device == (size_t)count ? 19 : 20);
    return memory_mib ? SUCCESS : NOT_SUPPORTED;
}

enum { P2P_INDEX_NVLINK = 2, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };

int nvmlDeviceGetP2PStatus(size_t first, size_t second, int index, unsigned *status) {
    if (!nvlink) return NOT_SUPPORTED;
    *status = index != P2P_INDEX_NVLINK || (first - 1) / nvlink == (second - 1) / nvlink ? P2P_OK : P2P_NOT_SUPPORTED;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *out) {
    *out = index + 1;
    return fails_by("first-lost") && index == 0 ? GPU_IS_LOST : SUCCESS;
}

static int fill_mask(const char *digits, unsigned words, unsigned long long *mask) {
    size_t length = strlen(digits);
    memset(mask, 0, words * sizeof *mask);
    for (size_t place = 0; place < length && place / 16 < words; place++) {
        char digit[] = {digits[length - 1 - place], 0};
        mask[place / 16] |= strtoull(digit, NULL, 16) << 4 * (place % 16);
    }
    return length ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetCpuAffinity(size_t device, unsigned words, unsigned long long *mask) {
    return fill_mask(near_cpus[(device - 1) % MOST_GPUS], words, mask);
}

int nvmlDeviceGetMemoryAffinity(size_t device, unsigned words, unsigned long long *mask, unsigned scope) {
    return fill_mask(near_nodes[(device - 1) % MOST_GPUS], words, mask);
}

int nvmlDeviceGetName(size_t device, char *out, unsigned size) {
    snprintf(out, size, "%s", fails_by("odd-one") && device == 1 ? "NVIDIA L40S" : name);
    return fails_by("lost") ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetMigMode(size_t device, unsigned *current, unsigned *pending) {
    *current = *pending = fails_by("mig");
    return SUCCESS;
}

struct fabric_info { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; };

int nvmlDeviceGetGpuFabricInfo(size_t device, struct fabric_info *info) {
    if (major < 9) return NOT_SUPPORTED;
    *info = (struct fabric_info){.cluster = {0, fabric}, .clique = fabric ? 2 : 0, .state = 3};
    return SUCCESS;
}
