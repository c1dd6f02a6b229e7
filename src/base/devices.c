#include "base/devices.h"

#include <glob.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/quantity.h"

int keel_usable_cpus(void)
{
    cpu_set_t allowed[8]; /* one set stops at 1024 processors */
    if (sched_getaffinity(0, sizeof allowed, allowed) != 0)
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    return CPU_COUNT_S(sizeof allowed, allowed);
}

static int count_paths(const char *pattern)
{
    glob_t found = {0};
    int count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? (int)found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static bool names_a_gpu(const char *entry, int installed)
{
    int64_t index;
    entry += strspn(entry, " \t\"'");
    if (keel_scan_digits(&entry, &index))
        return installed == 0 || index < installed;
    return strncmp(entry, "GPU-", 4) == 0 || strncmp(entry, "MIG-", 4) == 0;
}

int keel_gpus_listed(const char *list, int installed)
{
    int count = 0;
    while (list && names_a_gpu(list, installed)) {
        count++;
        const char *comma = strchr(list, ',');
        list = comma ? comma + 1 : NULL;
    }
    return count;
}

int keel_visible_gpus(void)
{
    /* A container gets device files for its own GPUs only; a host may have none until their first use. */
    int installed = count_paths("/dev/nvidia[0-9]*");
    if (installed == 0)
        installed = count_paths("/proc/driver/nvidia/gpus/*");
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    return list ? keel_gpus_listed(list, installed) : installed;
}
