#include "replica/internal.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/memfd.h"
#include "state/area.h"

void keel_shelf_unmap(struct keel_courier *courier, struct keel_shelf *shelf)
{
    if (shelf->window)
        keel_net_conceal(courier->meeting.net, shelf->window);
    if (shelf->memory)
        munmap(shelf->memory, shelf->size);
    *shelf = (struct keel_shelf){0};
}

int keel_shelf_fit(struct keel_courier *courier, struct keel_shelf *shelf, int owner, enum keel_area area,
                   size_t size, struct keel_error *err)
{
    struct stat file;
    int fd, rc = keel_area_reserve(courier->client, owner, area, size, false, &fd, err);
    if (rc != KEEL_OK)
        return rc;
    if (fstat(fd, &file) < 0) {
        rc = keel_fail(err, KEEL_ESYS, "cannot measure shared memory: %s", strerror(errno));
    } else if ((size_t)file.st_size > shelf->size) {
        keel_shelf_unmap(courier, shelf);
        if ((rc = keel_memfd_map(fd, (size_t)file.st_size, (void **)&shelf->memory, err)) == KEEL_OK)
            shelf->size = (size_t)file.st_size;
    }
    keel_close(&fd);
    return rc;
}
