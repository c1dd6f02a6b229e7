/* Joining and leaving a job, and its groups. */
#include "job/job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/memfd.h"
#include "job/binding.h"
#include "job/inner.h"
#include "job/launchers.h"
#include "job/own_agent.h"

/* Groups made after the loop began cannot be counted: a replacement has not seen the steps before it. */
enum { ORDINAL_LATE, ORDINAL_WORLD, ORDINAL_VOTE, ORDINAL_EXIT, ORDINAL_FIRST_MADE };
#define ORDINAL_LATE_ANNOUNCER (UINT64_MAX - 1)

static _Atomic pid_t joined_pid;
static struct keel_job *joined_job;

/* What `keel run` has set, or NULL. */
static const char *agents_address(void)
{
    const char *address = getenv(KEEL_AGENT_VARIABLE);
    return address && *address ? address : NULL;
}

bool keel_binding_has_agent(void)
{
    return agents_address() || keel_launcher_is_present();
}

static int greet(struct keel_job *job, struct keel_message *welcome, struct keel_error *err)
{
    const char *address = agents_address();
    if (!address)
        return keel_own_agent_greet(&job->client, &job->rank, welcome, err);
    char socket_name[100];
    struct keel_message hello = keel_message_of(KEEL_MSG_HELLO, 0);
    if (sscanf(address, "%99[^:]:%d:%d", socket_name, &job->rank, &hello.header.hello.process) != 3)
        return keel_fail(err, KEEL_EINVAL, KEEL_AGENT_VARIABLE "=%s was not set by `keel run`", address);
    hello.header.hello.rank = job->rank;
    int rc = keel_client_open(socket_name, &job->client, err);
    return rc == KEEL_OK ? keel_client_ask(job->client, &hello, welcome, err) : rc;
}

static int take_welcome(struct keel_job *job, struct keel_message *welcome, struct keel_error *err)
{
    job->epoch = welcome->header.epoch;
    job->prologue = welcome->header.welcome.prologue;
    job->replacement = welcome->header.welcome.replacement;
    size_t size = keel_board_size(welcome->header.welcome.ranks, welcome->header.welcome.nodes);
    int rc = keel_memfd_map(welcome->fd, size, (void **)&job->board, err);
    if (rc == KEEL_OK)
        job->rank += job->board->first_rank;
    keel_message_clear(welcome);
    return rc;
}

/* The place in the job that a program believes it has. */
struct belief {
    int rank, world;
};

static int check_belief(const struct keel_job *job, const struct belief *belief, struct keel_error *err)
{
    if (!belief || (belief->rank == job->rank && belief->world == job->board->world))
        return KEEL_OK;
    return keel_fail(err, KEEL_EINVAL, "this is rank %d of %d, not %d of %d", job->rank, job->board->world,
                     belief->rank, belief->world);
}

static int join_agent(struct keel_job *job, const struct belief *belief, struct keel_error *err)
{
    struct keel_message welcome;
    int rc = greet(job, &welcome, err);
    if (rc != KEEL_OK || (rc = take_welcome(job, &welcome, err)) != KEEL_OK)
        return rc;
    if ((rc = check_belief(job, belief, err)) != KEEL_OK)
        return rc;
    job->page = keel_board_page(job->board, job->rank);
    keel_page_hold(job->page);
    keel_job_tell(job, KEEL_MSG_ALIVE, NULL);
    job->witness = keel_witness_start(job->page, job->client);
    return KEEL_OK;
}

static int open_record(struct keel_job *job, struct keel_error *err)
{
    struct keel_record *record;
    int rc = keel_record_open(job->client, job->rank, job->prologue, (size_t)job->config.record_limit,
                              &record, err);
    if (rc == KEEL_OK)
        job->record = record;
    return rc;
}

static int join_alone(struct keel_job *job, struct keel_error *err)
{
    void *board =
        mmap(NULL, keel_board_size(1, 1), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (board == MAP_FAILED)
        return keel_fail_nomem(err);
    job->board = board;
    keel_board_init(job->board, (struct keel_layout){0, 1, (int32_t[]){0, 1}}, false);
    job->page = job->board->pages;
    job->epoch = job->board->epoch;
    return KEEL_OK;
}

/* The agent has checked the log's settings, and a rank that cannot log still trains. Alone, a program
 * logs only when asked to, and then a bad directory is its user's mistake. */
static int open_log(struct keel_job *job, struct keel_error *err)
{
    char who[32];
    if (!job->client && !keel_config_given(&job->config, "log-dir") && !job->config.log.to_stdout)
        return KEEL_OK;
    snprintf(who, sizeof who, "rank %d", job->rank);
    job->config.log.agent = job->board->agent;
    job->config.log.timeout_ns = job->config.stuck_after_ns;
    int rc = keel_log_open(&job->config.log, who, job->client ? NULL : err);
    job->logging = rc == KEEL_OK;
    return job->client ? KEEL_OK : rc;
}

static int open_groups(struct keel_job *job, struct keel_error *err)
{
    int size = job->board->world, *all = malloc((size_t)size * sizeof *all);
    if (!all || !(job->engine = keel_engine_create(job->board, job->rank, job->client, job->epoch,
                                                   job->config.checks, job))) {
        free(all);
        return keel_fail_nomem(err);
    }
    for (int rank = 0; rank < size; rank++)
        all[rank] = rank;
    int rc = keel_group_open(job->engine, all, size, ORDINAL_WORLD, KEEL_SLOT_CAPACITY, &job->world, err);
    if (rc == KEEL_OK)
        rc = keel_group_open(job->engine, all, size, ORDINAL_VOTE, KEEL_KIB, &job->loop.vote, err);
    if (rc == KEEL_OK)
        rc = keel_group_open(job->engine, all, size, ORDINAL_EXIT, KEEL_CACHE_LINE, &job->loop.exit, err);
    free(all);
    return rc;
}

static void destroy(struct keel_job *job)
{
    keel_binding_end_callbacks(job);
    keel_witness_stop(job->witness);
    keel_saved_close(job->loop.saved);
    keel_snapshots_unmap(&job->snapshots);
    keel_job_forget_regions(job);
    keel_engine_destroy(job->engine);
    keel_rma_destroy(job->rma);
    keel_record_close(job->record);
    if (job->client && job->page)
        keel_page_release(job->page);
    if (job->board)
        munmap(job->board, keel_board_size(job->board->ranks, job->board->nodes));
    keel_client_close(job->client);
    if (job->logging)
        keel_log_close();
    keel_config_free(&job->config);
    free(job->made_groups);
    free(job);
    joined_job = NULL;
    joined_pid = 0;
}

/* What only a program that calls Keel itself needs. */
static int connect_job(struct keel_job *job, struct keel_error *err)
{
    int rc = job->client && !job->record ? open_record(job, err) : KEEL_OK;
    if (rc == KEEL_OK && job->board->nodes > 1)
        rc = keel_engine_connect(job->engine, &job->config.net, err);
    job->connected = rc == KEEL_OK;
    return rc;
}

static int set_up(struct keel_job *job, const struct belief *belief, struct keel_error *err)
{
    int rc = keel_binding_has_agent() ? join_agent(job, belief, err) : join_alone(job, err);
    if (rc != KEEL_OK || (rc = open_log(job, err)) != KEEL_OK || (rc = open_groups(job, err)) != KEEL_OK)
        return rc;
    if (!belief && (rc = connect_job(job, err)) != KEEL_OK)
        return rc;
    job->snapshots = (struct keel_snapshots){.client = job->client, .board = job->board, .rank = job->rank};
    job->page->phase = KEEL_PHASE_PROLOGUE;
    keel_log(KEEL_INFO, "joined a job of %d ranks%s", job->board->world,
             job->replacement ? " as a replacement" : "");
    return KEEL_OK;
}

static int join(const struct belief *belief, struct keel_job **job_out, struct keel_error *err)
{
    if (joined_pid == getpid())
        return keel_fail(err, KEEL_EINVAL, "this process has joined its job already");
    struct keel_job *job = calloc(1, sizeof *job);
    if (!job)
        return keel_fail_nomem(err);
    int rc = keel_config_load_rank(&job->config, err);
    if (rc != KEEL_OK) {
        free(job);
        return rc;
    }
    joined_pid = job->pid = getpid();
    job->unclaimed = belief != NULL;
    if ((rc = set_up(job, belief, err)) == KEEL_OK)
        *job_out = joined_job = job;
    else
        destroy(job);
    return rc;
}

int keel_join(struct keel_job **job_out, struct keel_error *err)
{
    struct keel_job *job = joined_job;
    if (!job_out)
        return keel_fail(err, KEEL_EINVAL, "keel_join: the place for the job is NULL");
    if (!job || job->pid != getpid() || !job->unclaimed)
        return join(NULL, job_out, err);
    int rc = job->connected ? KEEL_OK : connect_job(job, err);
    if (rc == KEEL_OK) {
        job->unclaimed = false;
        *job_out = job;
    }
    return rc;
}

int keel_job_join_quietly(int rank, int world, struct keel_job **job_out, struct keel_error *err)
{
    struct belief belief = {rank, world};
    if (!agents_address())
        return keel_fail(err, KEEL_EINVAL, "`keel run` has not started this process");
    if (!joined_job || joined_job->pid != getpid())
        return join(&belief, job_out, err);
    int rc = check_belief(joined_job, &belief, err);
    if (rc == KEEL_OK)
        *job_out = joined_job;
    return rc;
}

void keel_leave(struct keel_job *job)
{
    if (!job || job->pid != getpid())
        return;
    keel_binding_break(job, NULL);
    keel_job_unguard(job);
    keel_log(KEEL_INFO, "left the job");
    if (job->ledger)
        job->unclaimed = true;
    else
        destroy(job);
}

struct keel_group *keel_world(struct keel_job *job)
{
    return job->world;
}

bool keel_is_replacement(const struct keel_job *job)
{
    return job->replacement;
}

static int create_counted(struct keel_job *job, const int *ranks, int size, struct keel_group **group,
                          struct keel_error *err)
{
    uint64_t *made = realloc(job->made_groups, (job->made_count + 1) * sizeof *made);
    if (!made)
        return keel_fail_nomem(err);
    job->made_groups = made;
    bool readable = ranks && size > 0 && size <= job->board->world;
    uint64_t digest = XXH3_64bits(ranks, readable ? (size_t)size * sizeof *ranks : 0);
    uint64_t ordinal = ORDINAL_FIRST_MADE;
    for (size_t i = 0; i < job->made_count; i++)
        ordinal += made[i] == digest;
    int rc = keel_group_open(job->engine, ranks, size, ordinal, KEEL_SLOT_CAPACITY, group, err);
    if (rc == KEEL_OK)
        made[job->made_count++] = digest;
    return rc;
}

static int create_group(struct keel_job *job, const int *ranks, int size, uint64_t late_ordinal,
                        struct keel_group **group_out, struct keel_error *err)
{
    if (job->loop.state == KEEL_LOOP_BEFORE)
        return create_counted(job, ranks, size, group_out, err);
    struct keel_group *group;
    int rc = keel_group_open(job->engine, ranks, size, late_ordinal, KEEL_SLOT_CAPACITY, &group, err);
    if (rc != KEEL_OK)
        return rc;
    /* Attaching now pairs such groups in the order in which they are made. */
    if ((rc = keel_group_attach(group, err)) == KEEL_OK)
        *group_out = group;
    else
        keel_group_destroy(group);
    return keel_job_result(job, rc, err);
}

int keel_group_create(struct keel_job *job, const int *ranks, int size, struct keel_group **group,
                      struct keel_error *err)
{
    if (!job || !group)
        return keel_fail(err, KEEL_EINVAL, "keel_group_create: the job or the place for the group is NULL");
    return create_group(job, ranks, size, ORDINAL_LATE, group, err);
}

int keel_binding_announcer_create(struct keel_job *job, const int *ranks, int size, bool of_host,
                                  struct keel_group **group, struct keel_error *err)
{
    int rc = create_group(job, ranks, size, ORDINAL_LATE_ANNOUNCER - of_host, group, err);
    if (rc == KEEL_OK)
        keel_group_only_announce(*group);
    return rc;
}
