#include "state/regions.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/util.h"

/* Replicas that drift apart in training differ nearly everywhere, so a sample this small shows it. */
#define SAMPLE_SIZE 256

int keel_regions_add(struct keel_regions *regions, const char *name, void *data, size_t size,
                     enum keel_scope scope, struct keel_error *err)
{
    if (regions->count == regions->capacity) {
        size_t capacity = 2 * regions->capacity + 16;
        struct keel_region *items = realloc(regions->items, capacity * sizeof *items);
        if (!items)
            return keel_fail_nomem(err);
        regions->items = items;
        regions->capacity = capacity;
    }
    char *copy = strdup(name);
    if (!copy)
        return keel_fail_nomem(err);
    regions->items[regions->count++] = (struct keel_region){copy, data, size, scope};
    return KEEL_OK;
}

struct keel_region *keel_regions_find(const struct keel_regions *regions, const char *name)
{
    for (size_t i = 0; i < regions->count; i++)
        if (strcmp(regions->items[i].name, name) == 0)
            return &regions->items[i];
    return NULL;
}

void keel_regions_clear(struct keel_regions *regions)
{
    for (size_t i = 0; i < regions->count; i++)
        free(regions->items[i].name);
    free(regions->items);
    *regions = (struct keel_regions){0};
}

struct keel_digest keel_regions_digest(const struct keel_regions *regions, bool whole, uint64_t seed)
{
    struct keel_digest digest = {0};
    uint64_t place = XXH3_64bits(&seed, sizeof seed);
    for (size_t i = 0; i < regions->count; i++) {
        const struct keel_region *region = &regions->items[i];
        if (region->scope != KEEL_REPLICATED)
            continue;
        size_t size = whole ? region->size : KEEL_LESSER(region->size, SAMPLE_SIZE);
        digest.layout =
            XXH3_64bits_withSeed(region->name, strlen(region->name), digest.layout + region->size);
        if (size > 0)
            digest.content = XXH3_64bits_withSeed((char *)region->data + place % (region->size - size + 1),
                                                  size, digest.content);
    }
    return digest;
}

uint64_t keel_region_digest(const struct keel_region *region)
{
    return XXH3_64bits(region->data, region->size);
}
