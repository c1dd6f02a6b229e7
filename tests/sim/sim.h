/* A whole job in one process and in simulated time: the real control code, in a model of all else. */
#pragma once

#include <stdio.h>

#include "../random.h"
#include "control/fence.h"
#include "plan.h"

#define TICK (100 * KEEL_MS)
#define DEFAULT_TICK (250 * KEEL_MS) /* for large jobs, which run with the default settings */
#define LOSS_TIME (KEEL_TICKS_TO_LOSS * TICK)
#define REACH_TIME (5 * KEEL_SECOND)
#define JOIN_TIME (8 * KEEL_SECOND)
#define REPLACE_TIME (6 * KEEL_SECOND)
#define STUCK_TIME (4 * KEEL_SECOND)
#define FIRST_STATE 1

enum event_kind {
    /* These wait while their agent is busy or paused. */
    EVENT_PACKET,
    EVENT_HANGUP,
    EVENT_HANDSHAKE,
    EVENT_TIMER,
    /* These do not. */
    EVENT_FREE,
    EVENT_BOOT,
    EVENT_WORK,
    EVENT_FAULT,
};

struct event {
    enum event_kind kind;
    int node;
    uint64_t member;                /* for which life of the node's agent, or 0 for any */
    struct keel_packet packet;      /* a hangup's peer is in `node` and `from` */
    struct keel_fence_packet fence; /* of KEEL_PACKET_FENCE */
    bool refused;
    struct event *next;
};

struct queue {
    struct entry *heap;
    size_t count, capacity;
    uint64_t pushed;
};

struct snapshot {
    uint64_t generation, state;
    uint32_t written_in;
};

enum rank_phase {
    RANK_UNSTARTED,
    RANK_DEAD,
    RANK_EXITED,
    RANK_STARTING,
    RANK_PROLOGUE,
    RANK_EPILOGUE,
    RANK_WRITING,
    /* These end with their epoch. */
    RANK_PARKED,
    RANK_COMPUTING,
    RANK_AWAITING_COPY,
    RANK_AT_BARRIER,
    RANK_VOTING,
    RANK_HALTED,
    RANK_LEAVING,
};

struct process {
    enum rank_phase phase;
    uint32_t start, epoch, halt;
    uint64_t state, next, generation, resume_frontier;
    size_t meetings; /* passed in this epoch */
    bool arrived, stepped, settled, wedged;
    bool claimed; /* the slot that it is writing */
};

struct rank {
    struct process process;
    int number;
    uint64_t frontier;
    struct snapshot slots[2];
};

/* Of all ranks, in a collective. */
struct meeting {
    int arrived;
    bool passed;
    uint32_t halt;
    uint64_t step, state, sum;
};

struct epoch {
    uint64_t *holders; /* by place: the member that has run it */
    struct keel_blob *addresses[KEEL_PARTIES];
    struct meeting *meetings;
    size_t meeting_count;
    int parked; /* ranks */
    bool resumed;
    struct keel_resume resume;
};

struct digest {
    uint64_t key[2], value;
};

struct digests {
    struct digest *items;
    size_t count;
};

#define KEPT_CHECKPOINTS 3
#define DRAFTS 8

struct disk {
    struct snapshot drafts[DRAFTS][DRAFTS][MOST_PLANNED_NODES]; /* by step, epoch and place */
    struct checkpoint {
        struct snapshot snapshot;
        int damaged_place; /* or -1 */
    } published[KEPT_CHECKPOINTS];
    uint64_t count;
};

/* Its arrays are for the agent's own place and its ward. */
struct saver {
    uint32_t round, surveyed, stood_in[2];
    bool answered, copied;
    struct snapshot copies[2];
    uint64_t loaded; /* a serial */
};

/* What an observer of all agents knows of one founding. */
struct job {
    uint64_t founder;
    struct job *older;
    struct keel_blob *founding, *roster, *view, *proposal; /* the last three are the newest */
    struct disk disk;
    struct epoch *epochs;
    size_t epoch_count;
    struct digests controllers, proposals, views, news, reports;
    uint32_t resumed_epoch;
    uint32_t safe_epoch; /* in which `safe_generation` was known to be at every buddy, or 0 */
    uint32_t safe_shape;
    uint64_t safe_generation, reached;
    bool paused, completed, crash_loop;
    bool doomed; /* the members that are left are no majority */
    int status;  /* or -1 */
};

struct agent {
    struct keel_cluster *cluster; /* NULL while there is no agent */
    uint64_t member;
    struct job *job;
    int64_t timer_at, fence_tick_at;
    uint64_t news_count, news_digest;
    uint64_t notes_sent, notes_heard;
    int64_t noted_at;
    struct keel_stamp stamp;
    uint64_t term;       /* of its last packet */
    bool troubled;       /* the others have had a reason to think it lost */
    int64_t outnumbered; /* since when it has not been able to reach a majority, or 0 */

    int place, places, world, rank_count, ward_count;
    uint32_t shape, halts, released;
    struct rank *ranks;
    struct snapshot (*copies)[2]; /* of the ranks of the place before, its ward */
    struct keel_fences *fences;
    uint32_t epoch, resumed_epoch, starts, entered[KEEL_PARTIES], met[KEEL_PARTIES];
    struct keel_resume resume;
    struct saver saver;
    bool choice_due, fetching, start_due, retired, leaving, ending, done_due;
    int status;
};

struct machine {
    int node, ranks;
    int64_t clock_offset, drift;
    bool off, unfit;
    int64_t troubled_until;
    int64_t paused_until, busy_until;
    int64_t cut_until[MOST_PLANNED_NODES]; /* what it sends to each node is lost until then */
    struct event *inbox, *inbox_end;
    struct agent agent;
};

enum tally {
    SAW_FINISH,
    SAW_GIVING_UP,
    SAW_ELECTION,
    SAW_SECOND_ELECTION,
    SAW_CLOSED,
    SAW_SILENT,
    SAW_RETIREMENT,
    SAW_TAKEOVER,
    SAW_FETCH,
    SAW_FIRST_NODE_BACK,
    SAW_REJOIN,
    SAW_ADRIFT,
    SAW_REPLACEMENT,
    SAW_RESTART,
    SAW_TWO_REPEATED,
    SAW_START_OVER,
    SAW_CHECKPOINT,
    SAW_DUMP,
    SAW_STAND_IN,
    SAW_RETRY,
    SAW_CHOICE,
    SAW_LATE_MANAGER,
    SAW_PAUSE,
    SAW_MIGRATION,
    SAW_DOWNGRADE,
    SAW_UPGRADE,
    /* Random plans seldom get to these. */
    SAW_WEDGED,
    SAW_MIXED_COPIES,
    SAW_FALLBACK,
    TALLIES,
};

struct sim {
    struct plan plan;
    struct random random;
    bool tracing, broken;
    bool resting; /* the ranks are in a long step */
    int64_t now;
    struct queue queue;
    struct machine *machines;
    int agents, boots_due;
    uint64_t lives;
    struct job *job; /* the newest */

    uint8_t *links; /* a bit for each ordered pair of nodes */
    int64_t storm_until, cuts_until, held_until;
    uint64_t packets;

    int next_fault, last_place, actor;
    bool awaiting_cue;
    int64_t calm_at;   /* when the last fault so far ends */
    int64_t unable_ns; /* for how long too few nodes have been in touch for the job to go on */
    int64_t surveyed_at;
    bool end_requested;
    int rank_faults;
    int *deaths; /* by rank: that no news has told of */
    bool *hung;  /* by rank */
    bool saw[TALLIES];

    void (*on_duty)(struct sim *sim, struct machine *machine, const struct keel_duty *duty);
    void *observer;
};

/* world.c */
struct sim *sim_create(const struct plan *plan, uint64_t seed, bool tracing);
void sim_destroy(struct sim *sim);
bool sim_step(struct sim *sim); /* false once all is over */
void sim_schedule(struct sim *sim, int64_t at, struct event event);
int64_t sim_clock(const struct sim *sim, const struct machine *machine);
int64_t sim_time_of(const struct sim *sim, const struct machine *machine, int64_t clock);
void *sim_grow(void *array, size_t count, size_t new_count, size_t size); /* zeroes what is new */

static inline bool sim_chance(struct sim *sim, int thousandths)
{
    return thousandths && (int)random_below(&sim->random, 1000) < thousandths;
}

/* At the founding. */
static inline int sim_places(const struct sim *sim)
{
    return sim->plan.nodes - sim->plan.spares;
}

static inline bool sim_is_large(const struct sim *sim)
{
    return sim->plan.nodes > MOST_PLANNED_NODES;
}

static inline uint64_t mix(uint64_t a, uint64_t b)
{
    return random_stream(a, b).state;
}

/* queue.c */
void queue_push(struct queue *queue, int64_t at, struct event *event);
struct event *queue_pop(struct queue *queue, int64_t *at);

/* network.c */
void network_send(struct sim *sim, struct machine *from, struct event event);
bool network_receive(struct sim *sim, struct machine *machine, const struct event *event);
void network_drop_links(struct sim *sim, struct machine *machine, bool noticed);
void network_reset_links(struct sim *sim, struct machine *machine);
bool network_carries(const struct sim *sim, int from, int to);

/* agent.c */
void agent_boot(struct sim *sim, struct machine *machine);
void agent_stop(struct sim *sim, struct machine *machine, bool noticed);
void agent_handle(struct sim *sim, struct machine *machine, const struct event *event);
void agent_report(struct sim *sim, struct machine *machine, struct keel_item item);
void agent_do_duties(struct sim *sim, struct machine *machine);
void agent_work(struct sim *sim, struct machine *machine);

/* place.c */
void place_host(struct sim *sim, struct machine *machine, int place, bool fetch);
void place_vacate(struct agent *agent);
void place_resume(struct agent *agent, const struct keel_course *course);
void place_on_fence(struct sim *sim, struct machine *machine, const struct event *event);
void place_work(struct sim *sim, struct machine *machine);
bool place_has_copied(struct sim *sim, const struct machine *machine, const struct rank *rank);

/* rank.c */
void rank_start(struct agent *agent, struct rank *rank);
void rank_advance(struct sim *sim, struct machine *machine, struct rank *rank);
void rank_announce(struct sim *sim, struct machine *machine, const struct rank *rank,
                   enum keel_event_type type);
void rank_die(struct sim *sim, struct machine *machine, struct rank *rank, bool from_outside);

/* saver.c */
void saver_work(struct sim *sim, struct machine *machine);
void saver_on_news(struct machine *machine, const struct keel_item *news);
bool saver_lets_write(const struct agent *agent, const struct snapshot *slot);
void check_saving(struct sim *sim, struct machine *machine, const struct keel_item *news);

/* manager.c */
void manager_order(struct sim *sim, struct machine *machine, enum keel_strategy strategy, int node);
void manager_work(struct sim *sim, struct machine *machine);
void manager_on_news(struct machine *machine, const struct keel_item *news);
void check_orders(struct sim *sim, struct machine *machine, const struct keel_item *news);

/* faults.c */
void faults_arm(struct sim *sim);
void faults_cue(struct sim *sim, enum cue cue, const struct machine *actor);
void faults_strike(struct sim *sim, struct fault fault);
void faults_on_time(struct sim *sim);

/* job.c */
struct job *job_join(struct sim *sim, struct machine *machine);
void job_destroy(struct job *job);
struct epoch *job_epoch(const struct sim *sim, struct job *job, uint32_t number);
struct keel_scene job_scene(const struct job *job);
struct agent *job_agent(struct sim *sim, const struct keel_seat *seat); /* NULL unless that member lives */

/* promises.c */
void check_packet(struct sim *sim, struct machine *machine, const struct keel_packet *packet);
void check_view(struct sim *sim, struct machine *machine);
void check_news(struct sim *sim, struct machine *machine, const struct keel_item *news);
void check_exit(struct sim *sim, struct machine *machine, const struct keel_duty *duty);

/* progress.c */
void check_holder(struct sim *sim, struct machine *machine);
void check_addresses(struct sim *sim, struct machine *machine, int party, const struct keel_blob *table);
void check_resume(struct sim *sim, struct machine *machine, const struct keel_course *course);
void check_step(struct sim *sim, struct machine *machine);
bool job_has_a_copy_of_everything(const struct job *job, struct keel_scene scene);
void note_doom(struct sim *sim);
void check_liveness(struct sim *sim);

/* trace.c. The machine may be NULL. */
#define trace(sim, ...) ((sim)->tracing ? trace_line(sim, __VA_ARGS__) : (void)0)
#define promise(sim, holds, ...) ((holds) ? (void)0 : trace_broken(sim, __VA_ARGS__))
__attribute__((format(printf, 3, 4))) void trace_line(const struct sim *sim, const struct machine *machine,
                                                      const char *format, ...);
__attribute__((format(printf, 3, 4))) void trace_broken(struct sim *sim, const struct machine *machine,
                                                        const char *format, ...);
void trace_plan(const struct sim *sim);
void trace_packet(const struct sim *sim, const struct machine *machine, const struct keel_packet *packet);
void trace_item(const struct sim *sim, const struct machine *machine, const char *verb,
                const struct keel_item *item);
void trace_duty(const struct sim *sim, const struct machine *machine, const struct keel_duty *duty);

/* scale.c */
extern const struct costs scale_costs;
bool scale_measure(int nodes, bool tracing);

/* fences.c */
bool fences_measure(int places);
