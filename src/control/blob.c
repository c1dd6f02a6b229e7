#include "base/allocate.h"
#include "control/view.h"

#include <stdlib.h>

struct keel_blob *keel_blob_create(size_t size)
{
    if (size > SIZE_MAX - sizeof(struct keel_blob))
        keel_out_of_memory();
    struct keel_blob *blob = keel_allocate(1, sizeof *blob + size);
    blob->users = 1;
    blob->size = size;
    return blob;
}

struct keel_blob *keel_blob_share(struct keel_blob *blob)
{
    if (blob)
        blob->users++;
    return blob;
}

void keel_blob_drop(struct keel_blob *blob)
{
    if (blob && --blob->users == 0)
        free(blob);
}
