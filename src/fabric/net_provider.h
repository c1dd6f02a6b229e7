/* Loading libfabric, and choosing among what it offers. */
#pragma once

#include <rdma/fabric.h>

#include "base/settings.h"

struct keel_provider {
    struct fi_info *info;
    struct fid_fabric *fabric;
    bool over_tcp;
    __typeof__(fi_freeinfo) *free_info;
    __typeof__(fi_strerror) *describe;
};

/* On failure nothing is left to close. The library stays loaded for good. */
int keel_provider_open(struct keel_provider *provider, const struct keel_net_options *options,
                       const char *host_address, struct keel_error *err);
void keel_provider_close(struct keel_provider *provider);
