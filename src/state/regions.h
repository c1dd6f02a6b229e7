/* The memory that a rank protects. */
#pragma once

#include <keel/keel.h>

struct keel_region {
    char *name;
    void *data;
    size_t size;
    enum keel_scope scope;
};

/* Zero-initialised, it is empty. */
struct keel_regions {
    struct keel_region *items;
    size_t count, capacity;
};

/* The region's name is copied. */
int keel_regions_add(struct keel_regions *regions, const char *name, void *data, size_t size,
                     enum keel_scope scope, struct keel_error *err);

struct keel_region *keel_regions_find(const struct keel_regions *regions, const char *name);
void keel_regions_clear(struct keel_regions *regions);

/* Digests of the replicated regions, for comparing ranks. */
struct keel_digest {
    uint64_t layout;  /* names and sizes, in order */
    uint64_t content; /* every byte if `whole`, else a few of each region, chosen by `seed` */
};

struct keel_digest keel_regions_digest(const struct keel_regions *regions, bool whole, uint64_t seed);
uint64_t keel_region_digest(const struct keel_region *region);
