#include "agent/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/devices.h"
#include "base/error.h"
#include "base/free_memory.h"
#include "base/memfd.h"
#include "base/settings.h"
#include "base/text.h"

/* The machine's free memory is looked up again after this much has been granted. */
#define UNCHECKED_BYTES (16 * KEEL_MIB)

struct segment {
    struct segment *next;
    uint64_t key, serial, size;
    int fd; /* until every member has it */
    int untaken, users;
    bool taken[]; /* by local rank */
};

struct area {
    int fd;
    uint64_t granted;
};

struct ledger {
    struct keel_ledger *mapped; /* or NULL, and no descriptor */
    int fd;
};

struct keel_memory {
    int ranks, owners; /* of areas: the ranks, then those of the previous node */
    int64_t limit;
    uint64_t total, unchecked;
    int board_fd;
    struct keel_board *board;
    struct segment *segments; /* oldest first */
    uint64_t last_serial;
    int handed_fd;          /* of a segment whose last member has just been answered */
    struct ledger *ledgers; /* by local rank, once any is asked for */
    struct area areas[][KEEL_AREAS];
};

/* What has been granted to ranks, but that they have not filled yet. */
static uint64_t promised(const struct keel_memory *memory)
{
    uint64_t sum = 0;
    for (int rank = 0; rank < memory->owners; rank++) {
        for (const struct area *area = memory->areas[rank]; area < memory->areas[rank] + KEEL_AREAS; area++) {
            struct stat file;
            uint64_t filled =
                area->fd >= 0 && fstat(area->fd, &file) == 0 ? (uint64_t)file.st_blocks * 512 : 0;
            sum += area->granted - KEEL_LESSER(filled, area->granted);
        }
    }
    return sum;
}

/* Count `more` bytes. If they do not fit, the message gives `expected` as the job's further need. */
static int take(struct keel_memory *memory, uint64_t more, uint64_t expected, const char *purpose,
                struct keel_error *err)
{
    char needed[32], available[32];
    keel_format_size(needed, memory->total + expected);
    if (memory->limit != KEEL_AUTO && memory->total + more > (uint64_t)memory->limit)
        return keel_fail(err, KEEL_ENOMEM,
                         "too little shared memory for %s: the job needs %s, and --memory-limit is %s",
                         purpose, needed, keel_format_size(available, (uint64_t)memory->limit));
    if (memory->unchecked + more > UNCHECKED_BYTES) {
        uint64_t free_bytes = keel_free_memory(""), unfilled = promised(memory);
        if (unfilled + more > free_bytes)
            return keel_fail(err, KEEL_ENOMEM,
                             "too little shared memory for %s: the job needs %s, and the machine or its "
                             "cgroup has room for %s",
                             purpose, needed,
                             keel_format_size(available, memory->total - unfilled + free_bytes));
        memory->unchecked = 0;
    } else {
        memory->unchecked += more;
    }
    memory->total += more;
    return KEEL_OK;
}

bool keel_memory_has_room(const struct keel_memory *memory, uint64_t size)
{
    return (memory->limit == KEEL_AUTO || memory->total + size <= (uint64_t)memory->limit) &&
           (size <= UNCHECKED_BYTES || promised(memory) + size <= keel_free_memory(""));
}

static int create_filled(struct keel_memory *memory, const char *name, uint64_t size, const char *purpose,
                         int *fd, struct keel_error *err)
{
    int rc = take(memory, size, size, purpose, err);
    if (rc != KEEL_OK)
        return rc;
    if ((rc = keel_memfd_create(name, fd, err)) != KEEL_OK ||
        (rc = keel_memfd_reserve(*fd, size, err)) != KEEL_OK) {
        keel_close(fd);
        memory->total -= size;
    }
    return rc;
}

static int ranks_of(struct keel_layout layout, int node)
{
    return layout.first_ranks[node + 1] - layout.first_ranks[node];
}

int keel_memory_create(struct keel_layout layout, int64_t limit, struct keel_memory **memory_out,
                       struct keel_error *err)
{
    int ranks = ranks_of(layout, layout.node);
    int owners =
        ranks + (layout.nodes > 1 ? ranks_of(layout, (layout.node + layout.nodes - 1) % layout.nodes) : 0);
    struct keel_memory *memory = malloc(sizeof *memory + (size_t)owners * sizeof *memory->areas);
    if (!memory)
        return keel_fail_nomem(err);
    *memory = (struct keel_memory){
        .ranks = ranks, .owners = owners, .limit = limit, .board_fd = -1, .handed_fd = -1};
    for (int rank = 0; rank < owners; rank++)
        for (int which = 0; which < KEEL_AREAS; which++)
            memory->areas[rank][which] = (struct area){.fd = -1};
    size_t size = keel_board_size(ranks, layout.nodes);
    int rc = create_filled(memory, "keel-board", size, "the board", &memory->board_fd, err);
    if (rc != KEEL_OK ||
        (rc = keel_memfd_map(memory->board_fd, size, (void **)&memory->board, err)) != KEEL_OK) {
        keel_memory_destroy(memory);
        return rc;
    }
    keel_board_init(memory->board, layout, ranks > keel_usable_cpus());
    *memory_out = memory;
    return KEEL_OK;
}

/* The board stays mapped: threads may still be waiting on its mutexes. */
void keel_memory_destroy(struct keel_memory *memory)
{
    if (!memory)
        return;
    keel_memory_drop_segments(memory);
    for (int rank = 0; rank < memory->owners; rank++)
        for (int which = 0; which < KEEL_AREAS; which++)
            keel_close(&memory->areas[rank][which].fd);
    for (int rank = 0; memory->ledgers && rank < memory->ranks; rank++) {
        if (memory->ledgers[rank].mapped) {
            munmap(memory->ledgers[rank].mapped, sizeof(struct keel_ledger));
            keel_close(&memory->ledgers[rank].fd);
        }
    }
    free(memory->ledgers);
    keel_close(&memory->board_fd);
    free(memory);
}

struct keel_board *keel_memory_board(const struct keel_memory *memory)
{
    return memory->board;
}

int keel_memory_board_fd(const struct keel_memory *memory)
{
    return memory->board_fd;
}

int keel_memory_open_ledger(struct keel_memory *memory, int rank, int *fd_out, struct keel_error *err)
{
    if (!memory->ledgers && !(memory->ledgers = calloc((size_t)memory->ranks, sizeof *memory->ledgers)))
        return keel_fail_nomem(err);
    struct ledger *ledger = &memory->ledgers[rank];
    size_t size = sizeof *ledger->mapped;
    int rc =
        ledger->mapped ? KEEL_OK : create_filled(memory, "keel-ledger", size, "a ledger", &ledger->fd, err);
    if (rc == KEEL_OK && !ledger->mapped &&
        (rc = keel_memfd_map(ledger->fd, size, (void **)&ledger->mapped, err)) != KEEL_OK) {
        keel_close(&ledger->fd);
        memory->total -= size;
    }
    if (rc == KEEL_OK)
        *fd_out = ledger->fd;
    return rc;
}

const struct keel_ledger *keel_memory_ledger(const struct keel_memory *memory, int rank)
{
    return memory->ledgers ? memory->ledgers[rank].mapped : NULL;
}

uint64_t keel_memory_total(const struct keel_memory *memory)
{
    return memory->total;
}

/* Its members reserve the pages: that may take longer than an agent can be silent. */
static int create_empty(struct keel_memory *memory, uint64_t size, int *fd, struct keel_error *err)
{
    int rc = take(memory, size, size, "one-sided operations", err);
    if (rc == KEEL_OK && (rc = keel_memfd_create("keel-allocation", fd, err)) != KEEL_OK)
        memory->total -= size;
    return rc;
}

static int create_segment(struct keel_memory *memory, const struct keel_header *request,
                          struct segment **segment_out, struct keel_error *err)
{
    struct segment *segment = calloc(1, sizeof *segment + (size_t)memory->ranks * sizeof(bool));
    if (!segment)
        return keel_fail_nomem(err);
    segment->key = request->segment.key;
    segment->size = request->segment.size;
    segment->serial = ++memory->last_serial;
    segment->untaken = segment->users = request->segment.members;
    segment->fd = -1;
    int rc = request->segment.shared_out
                 ? create_empty(memory, segment->size, &segment->fd, err)
                 : create_filled(memory, "keel-segment", segment->size, "collectives", &segment->fd, err);
    if (rc == KEEL_OK)
        *segment_out = segment;
    else
        free(segment);
    return rc;
}

static bool awaits(const struct segment *segment, int rank, const struct keel_header *request)
{
    return segment->key == request->segment.key && segment->size == request->segment.size &&
           segment->untaken > 0 && !segment->taken[rank];
}

int keel_memory_segment(struct keel_memory *memory, int rank, const struct keel_header *request,
                        struct keel_message *answer, struct keel_error *err)
{
    if (request->segment.members < 1)
        return keel_fail(err, KEEL_EINVAL, "malformed request for memory");
    struct segment **link = &memory->segments;
    keel_close(&memory->handed_fd);
    while (*link && !awaits(*link, rank, request))
        link = &(*link)->next;
    int rc = *link ? KEEL_OK : create_segment(memory, request, link, err);
    if (rc != KEEL_OK)
        return rc;
    struct segment *segment = *link;
    segment->taken[rank] = true;
    answer->header.segment.serial = segment->serial;
    answer->fd = segment->fd;
    if (--segment->untaken == 0) {
        memory->handed_fd = segment->fd;
        segment->fd = -1;
    }
    return KEEL_OK;
}

static void drop_segment(struct keel_memory *memory, struct segment **link)
{
    struct segment *segment = *link;
    *link = segment->next;
    memory->total -= segment->size;
    keel_close(&segment->fd);
    free(segment);
}

void keel_memory_release(struct keel_memory *memory, uint64_t serial)
{
    struct segment **link = &memory->segments;
    while (*link && (*link)->serial != serial)
        link = &(*link)->next;
    if (*link && --(*link)->users == 0)
        drop_segment(memory, link);
}

void keel_memory_drop_segments(struct keel_memory *memory)
{
    keel_close(&memory->handed_fd);
    while (memory->segments)
        drop_segment(memory, &memory->segments);
}

/* Both slots grow together, so that a job that will not fit is refused at its first snapshot. */
static int grant_slots(struct keel_memory *memory, int rank, uint64_t size, struct keel_error *err)
{
    struct area *areas = memory->areas[rank];
    uint64_t expected = 0;
    for (int other = 0; other < memory->owners; other++)
        expected += 2 * (size - KEEL_LESSER(memory->areas[other][KEEL_AREA_SLOT0].granted, size));
    int rc = take(memory, 2 * (size - areas[KEEL_AREA_SLOT0].granted), expected, "snapshots", err);
    if (rc == KEEL_OK)
        areas[KEEL_AREA_SLOT0].granted = areas[KEEL_AREA_SLOT1].granted = size;
    return rc;
}

static int grant_record(struct keel_memory *memory, struct area *area, uint64_t size, struct keel_error *err)
{
    uint64_t more = size - area->granted;
    int rc = take(memory, more, more, "the record of collectives before the loop", err);
    if (rc == KEEL_OK)
        area->granted = size;
    return rc;
}

int keel_memory_area(struct keel_memory *memory, int rank, enum keel_area which, uint64_t size, int *fd_out,
                     struct keel_error *err)
{
    if (rank >= memory->ranks || rank < KEEL_WARD(memory->owners - memory->ranks - 1) ||
        (unsigned)which >= KEEL_AREAS || size > INT64_MAX / 4096)
        return keel_fail(err, KEEL_EINVAL, "malformed request for memory");
    rank = rank < 0 ? memory->ranks + KEEL_WARD(rank) : rank;
    struct area *area = &memory->areas[rank][which];
    bool is_record = which == KEEL_AREA_RECORD;
    int rc = KEEL_OK;
    if (size > area->granted)
        rc = is_record ? grant_record(memory, area, size, err) : grant_slots(memory, rank, size, err);
    if (rc == KEEL_OK && area->fd < 0)
        rc = keel_memfd_create(is_record ? "keel-record" : "keel-snapshot", &area->fd, err);
    if (rc == KEEL_OK)
        *fd_out = area->fd;
    return rc;
}
