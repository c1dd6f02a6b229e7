/* Transfers in progress: the buffers that they use, and waiting for them. */
#include "rma/internal.h"

#include <limits.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

/* Beyond these, an operation waits for the oldest flight before it goes on. */
#define MOST_FLIGHTS 128
#define MOST_LOAD (2 * KEEL_MIB)

struct landing {
    struct keel_awaiting awaiting; /* first, so that it leads here */
    struct keel_rma *rma;
    struct keel_flight *flight;
};

/* Pages that it never needs are never touched. */
struct keel_flight *keel_flight_create(size_t packet_size)
{
    size_t places = packet_size / sizeof(struct keel_packed_run);
    struct keel_flight *flight = malloc(sizeof *flight + 2 * packet_size + places * sizeof *flight->places);
    if (!flight)
        return NULL;
    char *buffers = (char *)(flight + 1);
    *flight = (struct keel_flight){.request = (void *)buffers,
                                   .answer = (void *)(buffers + packet_size),
                                   .places = (void *)(buffers + 2 * packet_size)};
    return flight;
}

void keel_flight_reset(struct keel_flight *flight, struct keel_call call, int rank)
{
    flight->call = call;
    flight->rank = rank;
    flight->holder = -1;
    flight->is_call = false;
    flight->load = flight->places_count = flight->tail_size = 0;
    flight->request_size = sizeof *flight->request;
    flight->answer_size = sizeof *flight->answer;
}

static void ground(struct keel_rma *rma, struct keel_flight *flight)
{
    TAILQ_REMOVE(&rma->flying, flight, link);
    TAILQ_INSERT_HEAD(&rma->grounded, flight, link);
    rma->flights--;
    rma->load -= flight->load;
}

void keel_rma_ground_all(struct keel_rma *rma)
{
    while (!TAILQ_EMPTY(&rma->flying))
        ground(rma, TAILQ_FIRST(&rma->flying));
    rma->refusal.code = KEEL_OK;
}

int keel_rma_wait_for(struct keel_rma *rma, struct keel_awaiting *awaiting, struct keel_error *err)
{
    struct keel_error why;
    int rc = rma->host.await(rma->host.context, awaiting, &why);
    if (rc >= 0)
        return rc;
    keel_rma_ground_all(rma);
    if (awaiting->rank == rma->host.rank)
        return keel_error_copy(err, &why);
    return keel_fail(err, rc, "%s waited for rank %d: %.900s", keel_call_name(awaiting->call.kind),
                     awaiting->rank, why.text);
}

static bool at_once(struct keel_awaiting *awaiting)
{
    (void)awaiting;
    return true;
}

/* A wait finds the words for it, and stops the net. */
int keel_rma_interrupt(struct keel_rma *rma, struct keel_error *err)
{
    return keel_rma_wait_for(rma, &(struct keel_awaiting){.rank = rma->host.rank, .done = at_once}, err);
}

void keel_flight_call(struct keel_rma *rma, struct keel_flight *flight)
{
    flight->is_call = true;
    struct keel_net_request request = {flight->request, flight->tail,
                                       flight->request_size - flight->tail_size, flight->tail_size};
    keel_net_call(rma->host.net, flight->rank, request, flight->answer, flight->answer_size,
                  &flight->transfer);
}

/* One that has failed never lands: its wait goes on until the fault is known, which then has the culprit. */
bool keel_flight_has_landed(struct keel_rma *rma, struct keel_flight *flight)
{
    if (flight->transfer.status != KEEL_OK)
        return false;
    if (!flight->is_call)
        return true;
    size_t size = flight->transfer.size;
    if (size == sizeof *flight->answer && flight->answer->outcome == KEEL_ANSWER_BUSY) {
        flight->holder = flight->answer->holder;
        keel_flight_call(rma, flight);
        return false;
    }
    if (size != flight->answer_size || flight->answer->outcome != KEEL_ANSWER_DONE) {
        keel_error_set(&rma->refusal, KEEL_EINVAL,
                       "%s: rank %d has refused an address outside its allocations",
                       keel_call_name(flight->call.kind), flight->rank);
        return true;
    }
    for (size_t i = 0; i < flight->places_count; i++)
        keel_row_copy(&flight->places[i]);
    return true;
}

int keel_flight_awaited(const struct keel_rma *rma, const struct keel_flight *flight)
{
    return flight->holder >= 0 && flight->holder < rma->host.board->world ? flight->holder : flight->rank;
}

static bool has_landed(struct keel_awaiting *awaiting)
{
    struct landing *landing = (struct landing *)awaiting;
    bool landed = keel_flight_has_landed(landing->rma, landing->flight);
    awaiting->rank = keel_flight_awaited(landing->rma, landing->flight);
    return landed;
}

static int land(struct keel_rma *rma, struct keel_flight *flight, int64_t deadline, struct keel_error *err)
{
    /* Even a slow network moves a byte in a nanosecond. */
    struct landing landing = {{.call = flight->call,
                               .rank = keel_flight_awaited(rma, flight),
                               .deadline = deadline,
                               .busy_ns = (int64_t)flight->call.count,
                               .done = has_landed},
                              rma,
                              flight};
    int rc = keel_flight_has_landed(rma, flight) ? KEEL_OK : keel_rma_wait_for(rma, &landing.awaiting, err);
    if (rc == KEEL_OK)
        ground(rma, flight);
    return rc;
}

static int make_room(struct keel_rma *rma, struct keel_error *err)
{
    for (;;) {
        bool full = rma->flights >= MOST_FLIGHTS || rma->load >= MOST_LOAD;
        if (!full && !TAILQ_EMPTY(&rma->grounded))
            return KEEL_OK;
        struct keel_flight *fresh = full ? NULL : keel_flight_create(rma->packet_size);
        if (fresh) {
            TAILQ_INSERT_HEAD(&rma->grounded, fresh, link);
            return KEEL_OK;
        }
        int rc =
            rma->flights > 0 ? land(rma, TAILQ_FIRST(&rma->flying), KEEL_NEVER, err) : keel_fail_nomem(err);
        if (rc != KEEL_OK)
            return rc;
    }
}

int keel_flight_take(struct keel_rma_task *task, struct keel_flight **flight_out)
{
    struct keel_rma *rma = task->rma;
    int rc = make_room(rma, task->err);
    if (rc != KEEL_OK)
        return rc;
    if (task->ticket == 0)
        task->ticket = rma->last_ticket = rma->last_ticket % INT_MAX + 1;
    struct keel_flight *flight = TAILQ_FIRST(&rma->grounded);
    TAILQ_REMOVE(&rma->grounded, flight, link);
    TAILQ_INSERT_TAIL(&rma->flying, flight, link);
    rma->flights++;
    keel_flight_reset(flight, (struct keel_call){.kind = task->op->kind, .type = KEEL_UINT8}, task->op->rank);
    flight->ticket = task->ticket;
    *flight_out = flight;
    return KEEL_OK;
}

int keel_rma_pass_refusal(struct keel_rma *rma, struct keel_error *err)
{
    int rc = rma->refusal.code == KEEL_OK ? KEEL_OK : keel_error_copy(err, &rma->refusal);
    rma->refusal.code = KEEL_OK;
    return rc;
}

/* Those to this rank that are older than `end`, which may be NULL. */
static int land_all(struct keel_rma *rma, int rank, const struct keel_flight *end, int64_t deadline,
                    struct keel_error *err)
{
    for (struct keel_flight *next, *flight = TAILQ_FIRST(&rma->flying); flight != end; flight = next) {
        next = TAILQ_NEXT(flight, link);
        int rc = rank == KEEL_ALL_RANKS || flight->rank == rank ? land(rma, flight, deadline, err) : KEEL_OK;
        if (rc != KEEL_OK)
            return rc;
    }
    return keel_rma_pass_refusal(rma, err);
}

static const struct keel_flight *last_of(const struct keel_rma *rma, int ticket)
{
    const struct keel_flight *last = NULL;
    for (const struct keel_flight *it = TAILQ_FIRST(&rma->flying); it; it = TAILQ_NEXT(it, link))
        last = it->ticket == ticket ? it : last;
    return last;
}

/* Earlier operations on the same rank end too: ARMCI programs give them all one handle. */
int keel_rma_await(struct keel_rma *rma, int ticket, int64_t deadline, struct keel_error *err)
{
    if (ticket < 0)
        return keel_fail(err, KEEL_EINVAL, "%d is no ticket of a one-sided operation", ticket);
    int rc = keel_rma_check(rma, err);
    if (rc != KEEL_OK || ticket == 0)
        return rc;
    const struct keel_flight *last = last_of(rma, ticket);
    return last ? land_all(rma, last->rank, TAILQ_NEXT(last, link), deadline, err)
                : keel_rma_pass_refusal(rma, err);
}

int keel_rma_complete(struct keel_rma *rma, int rank, struct keel_error *err)
{
    int rc = keel_rma_check_rank(rma, KEEL_CALL_FENCE, rank == KEEL_ALL_RANKS ? 0 : rank, err);
    keel_bell_fence();
    return rc == KEEL_OK ? land_all(rma, rank, NULL, KEEL_NEVER, err) : rc;
}
