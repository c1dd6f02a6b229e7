/* Timeouts name those who waited. From them, and from who kept silent, set the scene for watch/blame.h. */
#include <stdlib.h>
#include <strings.h>

#include "base/util.h"
#include "diagnose/verdict.h"

enum { USUAL_CONNECT_TIMEOUT = 120, USUAL_EXEC_TIMEOUT = 1800 }; /* HCCL's, in seconds */

/* One wait, pieced together from the lines that a process wrote about it. */
struct wait {
    const struct keel_clue *first;
    int32_t word[W_COUNT], member, sequence, timeout;
    bool idle; /* it says that all its collectives are done */
    bool present, in_awaited_group, in_any_group;
};

struct stage {
    struct keel_case *c;
    struct keel_verdict *verdict;
    const struct keel_clue *first;
    struct wait *waits;
    struct keel_activity *activities;
    size_t count;
};

static void add_to_wait(const struct keel_case *c, struct wait *wait, const struct keel_clue *clue)
{
    int32_t started = clue->number[F_SEQ], done = clue->number[F_DONE];
    bool state = keel_role_of(clue) == ROLE_STATE;
    if (state && started == done) {
        wait->idle = started != KEEL_NONE;
        return;
    }
    if (!wait->first || keel_precedes(c, clue, wait->first))
        wait->first = clue;
    for (int w = 0; w < W_COUNT; w++)
        wait->word[w] = wait->word[w] ? wait->word[w] : clue->word[w];
    /* These count from 1, so that 0 means unknown. */
    int32_t sequence = state ? done : started;
    if (!wait->sequence && sequence >= 0 && sequence < INT32_MAX - 2)
        wait->sequence = sequence + 1 + state;
    if (!wait->member && clue->number[F_MEMBER] < KEEL_MOST_RANKS)
        wait->member = clue->number[F_MEMBER] + 1;
    wait->timeout = KEEL_GREATER(wait->timeout, clue->number[F_TIMEOUT]);
}

static bool tells_of_waiting(const struct keel_clue *clue)
{
    enum keel_role role = keel_role_of(clue);
    return clue->standing == STANDING_LIVE && clue->process != KEEL_NONE &&
           (role == ROLE_WAIT || role == ROLE_LOST || role == ROLE_STATE);
}

/* Edges come first, because they may name ranks that left no log. */
static void find_edges(struct stage *stage)
{
    struct keel_case *c = stage->c;
    struct keel_map groups = {0};
    KEEL_EACH_CLUE (clue, c)
        if (tells_of_waiting(clue) && clue->word[W_GROUP] &&
            keel_map_get(&groups, (uint64_t)clue->process + 1) < 0)
            *keel_map_at(&groups, (uint64_t)clue->process + 1) = clue->word[W_GROUP];
    KEEL_EACH_CLUE (clue, c) {
        if (!tells_of_waiting(clue))
            continue;
        int32_t peer =
            keel_peer_of(c, clue, KEEL_GREATER(keel_map_get(&groups, (uint64_t)clue->process + 1), 0));
        if (peer != KEEL_NONE && peer != clue->process)
            KEEL_PUSH(stage->verdict->waits, (struct keel_wait_edge){clue->process, peer});
    }
    keel_map_free(&groups);
}

static void gather_waits(struct stage *stage)
{
    struct keel_case *c = stage->c;
    struct keel_map awaited = {0};
    KEEL_EACH_CLUE (clue, c) {
        if (tells_of_waiting(clue)) {
            add_to_wait(c, &stage->waits[clue->process], clue);
            if (clue->word[W_GROUP] && (clue->flags & LINE_CANN))
                *keel_map_at(&awaited, (uint64_t)clue->word[W_GROUP]) = true;
        }
        if (keel_role_of(clue) == ROLE_PRESENT && clue->number[F_PEER] >= 0 &&
            clue->number[F_PEER] < c->world)
            stage->waits[keel_process_of_rank(c, clue->number[F_PEER])].present = true;
    }
    KEEL_EACH_CLUE (clue, c) {
        if (!awaited.count || clue->process == KEEL_NONE || !clue->word[W_GROUP] ||
            !(clue->flags & LINE_CANN))
            continue;
        stage->waits[clue->process].in_any_group = true;
        stage->waits[clue->process].in_awaited_group |=
            keel_map_get(&awaited, (uint64_t)clue->word[W_GROUP]) == true;
    }
    keel_map_free(&awaited);
}

/* Sends and receives differ by nature, and an all-to-all's sizes may. */
static void describe_call(const struct keel_case *c, const struct wait *wait, struct keel_activity *activity)
{
    const char *op = keel_names_text(&c->logs->names, wait->word[W_OP]);
    if (strcasestr(op, "send") || strcasestr(op, "recv") || strcasestr(op, "receive") ||
        strcasestr(op, "coalesced")) {
        activity->sequence = 0;
        return;
    }
    activity->operation = (uint64_t)wait->word[W_OP];
    if (wait->word[W_SHAPE] && !strcasestr(op, "toall") && !strcasestr(op, "to_all"))
        activity->arguments = keel_mix((uint64_t)wait->word[W_SHAPE], (uint64_t)wait->word[W_TYPE]) | 1;
}

static void describe_wait(const struct stage *stage, size_t index)
{
    const struct wait *wait = &stage->waits[index];
    const struct keel_clue *first = wait->first;
    struct keel_activity *activity = &stage->activities[index];
    int32_t rank = stage->c->processes.at[index].rank;
    activity->doing = KEEL_DOING_WAITING;
    if (keel_role_of(first) == ROLE_LOST)
        return;
    /* PyTorch names the group on few of its lines, but a group's ranks mostly stand in a row. */
    uint64_t by_offset = wait->member && rank >= 0 ? (uint64_t)(rank + 1 - wait->member) : 0;
    activity->group =
        first->flags & LINE_CANN ? keel_mix(first->rule->class, (uint64_t)wait->word[W_GROUP]) : by_offset;
    activity->sequence = (uint64_t)wait->sequence;
    describe_call(stage->c, wait, activity);
    if (!(first->flags & LINE_GUESSED_TIME) && first->rule->class == stage->first->rule->class)
        activity->since = first->time;
}

static enum keel_doing doing_without_wait(const struct stage *stage, size_t index, bool unlabelled_waits)
{
    const struct keel_process *process = &stage->c->processes.at[index];
    const struct wait *wait = &stage->waits[index];
    if (wait->present || (process->exit && unlabelled_waits))
        return KEEL_DOING_WAITING;
    if (wait->idle)
        return KEEL_DOING_ELSEWHERE;
    if ((wait->in_any_group && !wait->in_awaited_group) || process->rank == KEEL_NONE ||
        stage->c->logs->overflowed)
        return KEEL_DOING_APART;
    if (!process->seen)
        return KEEL_DOING_UNSEEN;
    return KEEL_DOING_SILENT;
}

static void describe_activities(struct stage *stage)
{
    struct keel_case *c = stage->c;
    bool unlabelled_waits = false, roll_call = false, failed = false;
    /* One rank that cannot connect, in a job of unknown size, shows only whose log was kept. */
    size_t waiters = 0, enough = 1 + (stage->first->rule->class == CLASS_LINK_SETUP && !c->sized);
    KEEL_EACH_CLUE (clue, c) {
        unlabelled_waits |= (keel_role_of(clue) == ROLE_WAIT || keel_role_of(clue) == ROLE_LOST) &&
                            clue->standing == STANDING_LIVE && keel_rank_of(c, clue) == KEEL_NONE;
        roll_call |= keel_role_of(clue) == ROLE_PRESENT;
    }
    for (size_t i = 0; i < stage->count; i++) {
        waiters += stage->waits[i].first != NULL;
        if (stage->waits[i].first)
            describe_wait(stage, i);
        else
            stage->activities[i].doing = doing_without_wait(stage, i, unlabelled_waits);
    }
    KEEL_EACH_CLUE (clue, c) {
        bool fails = keel_role_of(clue) == ROLE_ECHO ||
                     (keel_role_of(clue) == ROLE_TROUBLE && (clue->flags & LINE_CANN));
        if (fails && clue->standing == STANDING_LIVE && clue->process != KEEL_NONE &&
            stage->activities[clue->process].doing == KEEL_DOING_SILENT) {
            stage->activities[clue->process].doing = KEEL_DOING_ELSEWHERE;
            failed = true;
        }
    }
    for (size_t i = 0; i < stage->count && !failed; i++) {
        enum keel_doing *doing = &stage->activities[i].doing;
        bool missed_roll_call = roll_call && (*doing == KEEL_DOING_SILENT || *doing == KEEL_DOING_UNSEEN);
        /* No launcher cuts a CANN process short before its own timeout, unless a log says so. */
        bool kept_quiet = *doing == KEEL_DOING_SILENT && c->processes.at[i].cann && !c->processes.at[i].stop;
        if (missed_roll_call || kept_quiet)
            *doing = KEEL_DOING_ELSEWHERE;
        else if (*doing == KEEL_DOING_UNSEEN && waiters < enough) /* the unlabelled waits may be its own */
            *doing = KEEL_DOING_APART;
    }
}

static int64_t find_timeout(const struct stage *stage)
{
    bool connecting = stage->first->rule->class == CLASS_LINK_SETUP;
    const struct keel_rule *setting =
        keel_rules_find(stage->c->rules, connecting ? "hccl.connect-timeout" : "hccl.exec-timeout");
    int32_t seconds = 0;
    for (size_t i = 0; i < stage->count; i++)
        seconds = KEEL_GREATER(seconds, stage->waits[i].timeout);
    KEEL_EACH_CLUE (clue, stage->c)
        if (clue->rule == setting)
            seconds = KEEL_GREATER(seconds, clue->number[F_TIMEOUT]);
    if (!seconds && (stage->first->flags & LINE_CANN))
        seconds = connecting ? USUAL_CONNECT_TIMEOUT : USUAL_EXEC_TIMEOUT;
    return INT64_C(1000) * seconds;
}

static enum keel_blame ask(struct stage *stage, struct keel_wait_graph scene)
{
    void *scratch = keel_allocate(keel_blame_scratch(&scene), 1);
    bool *guilty = keel_allocate(scene.count, sizeof *guilty);
    enum keel_blame grounds = keel_blame(&scene, scratch, guilty);
    for (size_t i = 0; i < scene.count; i++)
        if (guilty[i])
            KEEL_PUSH(stage->verdict->culprits, (int32_t)i);
    free(scratch);
    free(guilty);
    return grounds;
}

/* A setting that ranks must share, such as TLS, is judged like a collective's arguments. */
static bool blame_odd_setting(struct keel_case *c, struct keel_verdict *verdict,
                              const struct keel_rule *setting)
{
    struct keel_verdict odd = {0};
    struct stage stage = {.c = c, .verdict = &odd, .count = c->processes.count};
    struct keel_activity *activities = keel_allocate(stage.count, sizeof *activities);
    const struct keel_clue *example = NULL;
    for (size_t i = 0; i < stage.count; i++)
        activities[i].doing = KEEL_DOING_APART;
    KEEL_EACH_CLUE (clue, c)
        if (clue->rule == setting && clue->process != KEEL_NONE)
            activities[clue->process] = (struct keel_activity){.doing = KEEL_DOING_WAITING,
                                                               .arguments = (uint64_t)clue->word[W_SHAPE]};
    bool differs = ask(&stage, (struct keel_wait_graph){.activities = activities, .count = stage.count}) !=
                   KEEL_BLAME_NOBODY;
    KEEL_EACH_CLUE (clue, c)
        if (differs && clue->rule == setting && (!odd.culprits.count || clue->process == odd.culprits.at[0]))
            example = clue;
    if (example) {
        keel_verdict_root(c, verdict, example);
        verdict->culprits.count = verdict->hosts.count = 0;
        verdict->grounds = NULL;
        verdict->alike = false;
        KEEL_EACH (process, odd.culprits)
            KEEL_PUSH(verdict->culprits, *process);
    }
    keel_verdict_free(&odd);
    free(activities);
    return example;
}

void keel_blame_settings(struct keel_case *c, struct keel_verdict *verdict)
{
    KEEL_EACH (rule, c->rules->all)
        if (rule->role == ROLE_SETTING && keel_rule_causes(c->rules, rule, verdict->rule) &&
            blame_odd_setting(c, verdict, rule))
            return;
}

/* If all reached the meeting point in time and still failed, the fault is with the one that holds it. */
static bool blame_rendezvous_root(struct stage *stage)
{
    const struct keel_rule *root = keel_rules_find(stage->c->rules, "hccl.root");
    const struct keel_clue *latest = NULL;
    if (stage->first->rule != keel_rules_find(stage->c->rules, "hccl.rendezvous-timeout"))
        return false;
    KEEL_EACH_CLUE (clue, stage->c)
        if (clue->rule == root && clue->process != KEEL_NONE &&
            (!latest || keel_precedes(stage->c, latest, clue)))
            latest = clue;
    if (latest)
        KEEL_PUSH(stage->verdict->culprits, latest->process);
    return latest;
}

/* Where each rank has a watchdog of its own, one that only found the others gone had not been waiting. */
static bool blame_only_bereaved(struct stage *stage)
{
    int32_t only = KEEL_NONE;
    size_t timed_out = 0;
    if (stage->first->rule != keel_rules_find(stage->c->rules, "c10d.watchdog"))
        return false;
    for (size_t i = 0; i < stage->count; i++) {
        const struct keel_clue *first = stage->waits[i].first;
        if (first && keel_role_of(first) != ROLE_LOST)
            timed_out++;
        else if (stage->c->processes.at[i].rank != KEEL_NONE)
            only = only == KEEL_NONE && first ? (int32_t)i : KEEL_AMBIGUOUS;
    }
    if (only < 0 || timed_out < 2)
        return false;
    KEEL_PUSH(stage->verdict->culprits, only);
    return true;
}

static bool calls_differ(const struct stage *stage)
{
    const struct keel_activity *culprit = &stage->activities[stage->verdict->culprits.at[0]];
    for (size_t i = 0; i < stage->count; i++) {
        const struct keel_activity *other = &stage->activities[i];
        if (other->group == culprit->group && other->operation && culprit->operation &&
            other->operation != culprit->operation)
            return true;
    }
    return false;
}

static void judge(struct stage *stage)
{
    static const char *const names[] = {
        [KEEL_BLAME_NOBODY] = "blame.nobody",       [KEEL_BLAME_ABSENT] = "blame.absent",
        [KEEL_BLAME_BEHIND] = "blame.behind",       [KEEL_BLAME_OPERATION] = "blame.operation",
        [KEEL_BLAME_ARGUMENTS] = "blame.arguments", [KEEL_BLAME_CHAIN_END] = "blame.chain-end",
        [KEEL_BLAME_LATE] = "blame.late",           [KEEL_BLAME_CYCLE] = "blame.cycle",
    };
    struct keel_verdict *verdict = stage->verdict;
    enum keel_blame grounds =
        ask(stage, (struct keel_wait_graph){stage->activities, stage->count, verdict->waits.at,
                                            verdict->waits.count, find_timeout(stage)});
    const char *name = names[grounds];
    if (grounds == KEEL_BLAME_NOBODY && blame_rendezvous_root(stage))
        name = "blame.rendezvous-root";
    else if (grounds == KEEL_BLAME_NOBODY && blame_only_bereaved(stage))
        name = "blame.absent";
    verdict->grounds = keel_rules_find(stage->c->rules, name);
    /* A link has two ends; but when every rank of a collective waits for the next, none stands out. */
    if (grounds == KEEL_BLAME_CYCLE && verdict->class != CLASS_LINK_SETUP &&
        verdict->culprits.count >= (size_t)stage->c->world)
        verdict->culprits.count = 0;
    /* One rank's word against another's settles no disagreement. */
    if ((grounds == KEEL_BLAME_CHAIN_END || grounds == KEEL_BLAME_ABSENT) &&
        verdict->class == CLASS_COLLECTIVE_MISMATCH && verdict->waits.count == 1)
        verdict->culprits.count = 0;
    if (grounds == KEEL_BLAME_OPERATION || grounds == KEEL_BLAME_ARGUMENTS ||
        (grounds == KEEL_BLAME_BEHIND && calls_differ(stage)))
        verdict->class = CLASS_COLLECTIVE_MISMATCH;
}

void keel_blame_waits(struct keel_case *c, struct keel_verdict *verdict, const struct keel_clue *first)
{
    struct stage stage = {.c = c, .verdict = verdict, .first = first};
    find_edges(&stage);
    for (int32_t rank = 0; rank < c->world; rank++)
        keel_process_of_rank(c, rank);
    stage.count = c->processes.count;
    stage.waits = keel_allocate(stage.count, sizeof *stage.waits);
    stage.activities = keel_allocate(stage.count, sizeof *stage.activities);
    gather_waits(&stage);
    describe_activities(&stage);
    judge(&stage);
    free(stage.waits);
    free(stage.activities);
}
