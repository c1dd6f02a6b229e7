#include "fabric/meeting.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"

static int headcount(const struct keel_meeting *meeting)
{
    return meeting->party == KEEL_PARTY_RANKS ? meeting->board->world : meeting->board->nodes;
}

static size_t table_size(const struct keel_meeting *meeting)
{
    return (size_t)headcount(meeting) * sizeof *meeting->table;
}

void keel_meeting_leave(struct keel_meeting *meeting)
{
    keel_net_leave(meeting->net);
    if (meeting->table)
        munmap(meeting->table, table_size(meeting));
    meeting->table = NULL;
    meeting->epoch = 0;
}

int keel_meeting_enter(struct keel_meeting *meeting, uint32_t epoch, struct keel_error *err)
{
    struct keel_address own;
    keel_meeting_leave(meeting);
    int rc = keel_net_enter(meeting->net, epoch, &own, err);
    if (rc != KEEL_OK)
        return rc;
    meeting->epoch = epoch;
    struct keel_message notice = keel_message_of(KEEL_MSG_ADDRESS, epoch);
    notice.payload = &own;
    notice.size = sizeof own;
    keel_client_tell(meeting->client, &notice);
    return KEEL_OK;
}

static int fetch_table(struct keel_meeting *meeting, struct keel_error *err)
{
    struct keel_message answer, request = keel_message_of(KEEL_MSG_ADDRESSES, meeting->epoch);
    int rc = keel_client_ask(meeting->client, &request, &answer, err);
    if (rc != KEEL_OK)
        return rc;
    void *table = mmap(NULL, table_size(meeting), PROT_READ, MAP_SHARED, answer.fd, 0);
    if (table == MAP_FAILED)
        rc = keel_fail(err, KEEL_ESYS, "cannot map the table of addresses: %s", strerror(errno));
    else
        meeting->table = table;
    keel_message_clear(&answer);
    return rc;
}

int keel_meeting_poll(struct keel_meeting *meeting, struct keel_error *err)
{
    if (keel_net_has_starved(meeting->net))
        return keel_fail(err, KEEL_ESYS,
                         "no memory for a transfer between nodes; check `ulimit -v` and `ulimit -l`");
    if (meeting->table)
        return KEEL_OK;
    if (meeting->epoch == 0 || meeting->board->met_in[meeting->party] != meeting->epoch)
        return KEEL_PENDING;
    int rc = fetch_table(meeting, err);
    if (rc == KEEL_OK)
        keel_net_set_peers(meeting->net, meeting->table, headcount(meeting));
    return rc != KEEL_OK && meeting->board->epoch != meeting->epoch ? KEEL_PENDING : rc;
}
