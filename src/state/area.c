#include "state/area.h"

#include "base/memfd.h"

int keel_area_reserve(struct keel_client *client, int rank, enum keel_area which, size_t size, bool optional,
                      int *fd_out, struct keel_error *err)
{
    struct keel_message answer, request = keel_message_of(KEEL_MSG_AREA, 0);
    request.header.area.rank = rank;
    request.header.area.which = which;
    request.header.area.size = size;
    request.header.area.optional = optional;
    int rc = keel_client_ask(client, &request, &answer, err);
    if (rc != KEEL_OK)
        return rc;
    /* The agent only grants the room: filling gigabytes would keep it from its watch. */
    if ((rc = keel_memfd_reserve(answer.fd, size, err)) == KEEL_OK) {
        *fd_out = answer.fd;
        answer.fd = -1;
    }
    keel_message_clear(&answer);
    return rc;
}

int keel_area_open(struct keel_client *client, int rank, enum keel_area which, int *fd_out,
                   struct keel_error *err)
{
    return keel_area_reserve(client, rank, which, 0, false, fd_out, err);
}
