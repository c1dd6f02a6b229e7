/* The order of questions: from Keel's own word down to the faintest sign. The first that has an answer gives
 * the root; then whatever explains that takes its place. */
#include "diagnose/verdict.h"

#include <signal.h>
#include <stdlib.h>

#include "base/util.h"

#define SAME_MOMENT (2 * KEEL_MINUTE)

static bool is_live(const struct keel_clue *clue, enum keel_role role)
{
    return clue->standing == STANDING_LIVE && keel_role_of(clue) == role;
}

/* Of equals, one that names a class or a reason says more than one that merely came first. */
static const struct keel_clue *first_in_role(const struct keel_case *c, enum keel_role role)
{
    const struct keel_clue *best = NULL;
    int best_worth = 0;
    KEEL_EACH_CLUE (clue, c) {
        if (!is_live(clue, role) || (keel_is_system(clue) && role != ROLE_ENDING))
            continue;
        int worth = role == ROLE_ENDING ? clue->rule->firm + (clue->rule->class != CLASS_SCHEDULER_KILL)
                    : role == ROLE_EXIT ? keel_rank_of(c, clue) != KEEL_NONE
                                        : (clue->rule->class != CLASS_UNKNOWN) +
                                              (clue->rule->class == CLASS_COLLECTIVE_MISMATCH);
        if (!best || worth > best_worth || (worth == best_worth && keel_precedes(c, clue, best))) {
            best = clue;
            best_worth = worth;
        }
    }
    return best;
}

static bool conclude(struct keel_case *c, struct keel_verdict *verdict, const struct keel_clue *root)
{
    if (root) {
        keel_verdict_root(c, verdict, root);
        keel_blame_root(c, verdict);
    }
    return root;
}

/* Every node's events end with the fault as that node saw it. The two sides of a cut network blame each
 * other, so the account that most nodes give counts. */
static const struct keel_clue *last_keel_fault(const struct keel_case *c)
{
    const struct keel_clue *best = NULL;
    struct keel_map votes = {0};
    int32_t most = 0;
    for (size_t start = 0, end; start < c->clues.count; start = end) {
        const struct keel_clue *last = NULL;
        end = keel_stream_end(c, start);
        for (size_t i = start; i < end; i++)
            if (is_live(c->clues.at[i], ROLE_ACCUSE) && (c->clues.at[i]->flags & LINE_KEEL))
                last = c->clues.at[i];
        if (!last)
            continue;
        int32_t count = ++*keel_map_at(&votes, keel_hash(last->text, strlen(last->text))) + 1;
        if (!best || count > most || (count == most && keel_precedes(c, best, last))) {
            best = last;
            most = count;
        }
    }
    keel_map_free(&votes);
    return best;
}

static bool is_stranded(const struct keel_clue *clue)
{
    return (clue->flags & LINE_KEEL) && strstr(clue->text, "does not answer, and node ");
}

/* A node that finds no majority blames itself. If no side found one, none is more to blame than another. */
static bool fell_apart(const struct keel_case *c, const struct keel_clue *last)
{
    if (!is_stranded(last))
        return false;
    KEEL_EACH_CLUE (clue, c)
        if (is_live(clue, ROLE_ACCUSE) && is_stranded(clue) && strcmp(clue->text, last->text) != 0)
            return true;
    return false;
}

/* Keel watched the ranks from outside: its last fault is the one that ended the job. */
static bool ask_keel(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *last = last_keel_fault(c);
    if (!last)
        return false;
    keel_verdict_root(c, verdict, last);
    if (fell_apart(c, last)) {
        verdict->class = CLASS_NETWORK_LINK;
        return true;
    }
    KEEL_EACH_CLUE (clue, c) {
        if (clue->source != last->source || clue->line != last->line || clue->rule != last->rule)
            continue;
        if (clue->process >= 0)
            KEEL_PUSH(verdict->culprits, clue->process);
        if (clue->word[W_HOST])
            KEEL_PUSH(verdict->hosts, clue->word[W_HOST]);
    }
    bool all =
        c->world > 1 && verdict->culprits.count >= (size_t)c->world && verdict->class != CLASS_HOST_HARDWARE;
    if (all || verdict->rule->blames == BLAMES_NOBODY)
        verdict->culprits.count = 0;
    verdict->alike = all;
    return true;
}

static bool is_about(int64_t time, int64_t other)
{
    return time && other && llabs(time - other) <= SAME_MOMENT;
}

/* An ending on one node starts the others' waits; but a launcher also ends a job that has long hung. */
static const struct keel_clue *ending_behind(const struct keel_case *c, const struct keel_clue *effect)
{
    int64_t waited = INT64_C(1000) * effect->number[F_TIMEOUT];
    KEEL_EACH_CLUE (clue, c) {
        if (!is_live(clue, ROLE_ENDING))
            continue;
        bool elsewhere = keel_stream_of(c, clue) != keel_stream_of(c, effect);
        if (waited > 2 * SAME_MOMENT && is_about(clue->time, effect->time - waited) && elsewhere)
            return clue;
        if (clue->rule->firm && clue->rule->causes && keel_rule_causes(c->rules, clue->rule, effect->rule) &&
            (elsewhere || keel_role_of(effect) != ROLE_WAIT) &&
            (effect->process == KEEL_NONE || elsewhere || !c->processes.at[effect->process].exit ||
             keel_stands_above(c, clue, c->processes.at[effect->process].exit)))
            return clue;
    }
    return NULL;
}

static bool blame_ending(struct keel_case *c, struct keel_verdict *verdict, const struct keel_clue *effect)
{
    const struct keel_clue *ending = effect ? ending_behind(c, effect) : NULL;
    if (ending)
        keel_verdict_root(c, verdict, effect);
    return conclude(c, verdict, ending);
}

/* The one peer that all who lost a connection name, or KEEL_NONE. */
static int32_t only_lost_peer(struct keel_case *c)
{
    int32_t only = KEEL_NONE;
    KEEL_EACH_CLUE (clue, c) {
        int32_t peer = is_live(clue, ROLE_LOST) ? keel_peer_of(c, clue, 0) : KEEL_NONE;
        if (peer != KEEL_NONE)
            only = only == KEEL_NONE || only == peer ? peer : KEEL_AMBIGUOUS;
    }
    return KEEL_GREATER(only, KEEL_NONE);
}

static bool ask_causes(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *cause = keel_first_cause(c), *ending = first_in_role(c, ROLE_ENDING);
    if (cause && ending && ending->rule->firm && cause->number[F_SIGNAL] == SIGKILL)
        return false;
    if (blame_ending(c, verdict, cause))
        return true;
    if (!conclude(c, verdict, cause))
        return false;
    /* Nothing says whose error it is; the ranks that then waited show whose it is not. */
    const struct keel_clue *wait = first_in_role(c, ROLE_WAIT),
                           *lost = wait ? wait : first_in_role(c, ROLE_LOST);
    if (lost && !verdict->culprits.count && !verdict->alike && verdict->rule->blames == BLAMES_SELF) {
        struct keel_verdict of_waits = {0};
        keel_blame_waits(c, &of_waits, lost);
        if (of_waits.grounds == keel_rules_find(c->rules, "blame.absent") && of_waits.culprits.count == 1) {
            KEEL_PUSH(verdict->culprits, of_waits.culprits.at[0]);
            verdict->grounds = of_waits.grounds;
        } else if (keel_role_of(cause) == ROLE_CRASH && only_lost_peer(c) != KEEL_NONE) {
            KEEL_PUSH(verdict->culprits, only_lost_peer(c));
            verdict->grounds = keel_rules_find(c->rules, "blame.common-target");
        }
        keel_verdict_free(&of_waits);
    }
    return true;
}

/* Those whom most others accuse. Where each is listed with its count of collectives, the last in the race. */
static bool ask_accusers(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *first = first_in_role(c, ROLE_ACCUSE);
    struct keel_map votes = {0};
    int32_t most = 0, fewest_calls = INT32_MAX;
    if (!first)
        return false;
    keel_verdict_root(c, verdict, first);
    KEEL_EACH_CLUE (clue, c)
        if (is_live(clue, ROLE_ACCUSE) && clue->number[F_SEQ] >= 0)
            fewest_calls = KEEL_LESSER(fewest_calls, clue->number[F_SEQ]);
    KEEL_EACH_CLUE (clue, c) {
        bool accuses = is_live(clue, ROLE_ACCUSE) && clue->number[F_SEQ] <= fewest_calls;
        int32_t accused = accuses ? keel_peer_of(c, clue, 0) : KEEL_NONE;
        if (accused == KEEL_NONE)
            continue;
        int32_t count = ++*keel_map_at(&votes, (uint64_t)accused + 1) + 1;
        most = KEEL_GREATER(most, count);
        if (clue->process != KEEL_NONE && clue->process != accused)
            KEEL_PUSH(verdict->waits, (struct keel_wait_edge){clue->process, accused});
    }
    for (size_t i = 0; i < c->processes.count && most > 0; i++)
        if (keel_map_get(&votes, i + 1) + 1 == most)
            KEEL_PUSH(verdict->culprits, (int32_t)i);
    if (most == 0 && first->word[W_PEER_ADDR])
        KEEL_PUSH(verdict->hosts, first->word[W_PEER_ADDR]);
    keel_map_free(&votes);
    return true;
}

static bool ask_exits(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *exit = first_in_role(c, ROLE_EXIT), *echo = first_in_role(c, ROLE_ECHO);
    if (!exit || keel_rank_of(c, exit) == KEEL_NONE)
        return false;
    conclude(c, verdict, exit);
    if (!echo || echo->rule->class == CLASS_UNKNOWN)
        return true;
    keel_verdict_root(c, verdict, echo);
    if (echo->rule->blames == BLAMES_NOBODY)
        keel_blame_root(c, verdict);
    return true;
}

static bool blame_waiting(struct keel_case *c, struct keel_verdict *verdict, const struct keel_clue *first)
{
    if (!first)
        return false;
    keel_verdict_root(c, verdict, first);
    if (first->rule->blames != BLAMES_NOBODY)
        keel_blame_waits(c, verdict, first);
    return true;
}

static bool ask_waits(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *first = first_in_role(c, ROLE_WAIT);
    return blame_ending(c, verdict, first) || blame_waiting(c, verdict, first);
}

/* A bare cancellation is also how a launcher cleans up after a failure. */
static bool ask_endings(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *ending = first_in_role(c, ROLE_ENDING);
    const struct keel_rule *task_failure = keel_rules_find(c->rules, "slurm.task-failure");
    KEEL_EACH_CLUE (clue, c)
        if (ending && !ending->rule->firm && keel_stands_above(c, clue, ending) &&
            (is_live(clue, ROLE_LOST) || is_live(clue, ROLE_EXIT) || is_live(clue, ROLE_ECHO) ||
             clue->rule == task_failure))
            return false;
    return conclude(c, verdict, ending);
}

static bool ask_lost_peers(struct keel_case *c, struct keel_verdict *verdict)
{
    return blame_waiting(c, verdict, first_in_role(c, ROLE_LOST));
}

/* A process that its launcher found terminated, before anything had failed, was ended from outside. */
static bool ask_terminated(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_rule *traceback = keel_rules_find(c->rules, "python.traceback"),
                           *task_failure = keel_rules_find(c->rules, "slurm.task-failure");
    const struct keel_clue *terminated = NULL;
    KEEL_EACH_CLUE (clue, c) {
        if (!terminated && is_live(clue, ROLE_STOP) && clue->rule->role == ROLE_EXIT)
            terminated = clue;
        bool of_launcher = clue->rule == traceback || (terminated && keel_role_of(clue) == ROLE_ECHO);
        if (clue->rule == task_failure ||
            (clue->standing == STANDING_LIVE && keel_tells_of_failure(clue) && !of_launcher))
            return false;
    }
    if (!terminated)
        return false;
    KEEL_PUSH(verdict->chain, terminated);
    verdict->rule = keel_rules_find(c->rules, "signal.15");
    verdict->class = verdict->rule->class;
    return true;
}

/* A launcher stops all but the one that failed. */
static void blame_unstopped(struct keel_case *c, struct keel_verdict *verdict)
{
    int32_t only = KEEL_NONE;
    for (int32_t rank = 0; rank < c->world && only != KEEL_AMBIGUOUS; rank++) {
        int32_t process = keel_process_of_rank(c, rank);
        if (!c->processes.at[process].stop)
            only = only == KEEL_NONE ? process : KEEL_AMBIGUOUS;
    }
    if (only >= 0 && c->world > 2) {
        KEEL_PUSH(verdict->culprits, only);
        verdict->grounds = keel_rules_find(c->rules, "blame.unstopped");
    }
}

static bool ask_other_signs(struct keel_case *c, struct keel_verdict *verdict)
{
    static const enum keel_role signs[] = {ROLE_ECHO, ROLE_EXIT, ROLE_TROUBLE, ROLE_STOP};
    for (size_t i = 0; i < KEEL_COUNT_OF(signs); i++) {
        const struct keel_clue *sign = first_in_role(c, signs[i]);
        if (sign && signs[i] == ROLE_STOP) { /* those whom a launcher stops are not to blame */
            keel_verdict_root(c, verdict, sign);
            blame_unstopped(c, verdict);
            return true;
        }
        if (conclude(c, verdict, sign))
            return true;
    }
    return false;
}

/* A process that began again and never said which rank it is hangs in its start-up. */
static bool ask_restarted(struct keel_case *c, struct keel_verdict *verdict)
{
    bool others_came_back = false;
    const struct keel_clue *stuck = NULL;
    KEEL_EACH_CLUE (clue, c) {
        if (!(clue->flags & LINE_STARTS_AGAIN) || clue->process == KEEL_NONE)
            continue;
        others_came_back |= keel_rank_of(c, clue) != KEEL_NONE;
        stuck = keel_rank_of(c, clue) == KEEL_NONE ? clue : stuck;
    }
    if (!stuck || !others_came_back)
        return false;
    KEEL_PUSH(verdict->chain, stuck);
    KEEL_PUSH(verdict->culprits, stuck->process);
    verdict->rule = keel_rules_find(c->rules, "blame.not-back");
    verdict->class = verdict->rule->class;
    return true;
}

static int gravity(enum keel_class class)
{
    return class == CLASS_DEVICE_HARDWARE ? 3 : class == CLASS_HOST_HARDWARE ? 2 : class == CLASS_HOST_OOM;
}

static bool ask_systems(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *worst = NULL;
    KEEL_EACH_CLUE (clue, c) {
        if (!is_live(clue, ROLE_CAUSE))
            continue;
        int graver = worst ? gravity(clue->rule->class) - gravity(worst->rule->class) : 1;
        if (graver > 0 || (graver == 0 && keel_precedes(c, clue, worst)))
            worst = clue;
    }
    return conclude(c, verdict, worst);
}

/* Gradients that stay NaN to the log's end raise no error, yet nothing is learnt any more. */
static bool ask_gradients(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_rule *nan_gradient = keel_rules_find(c->rules, "training.nan-gradient");
    KEEL_EACH_CLUE (clue, c)
        if (clue->rule == nan_gradient && clue->standing == STANDING_LIVE && clue->count > 1)
            return conclude(c, verdict, clue);
    return false;
}

/* A job that hangs, or whose launcher's words are missing, may leave just a complaint as its last line. One
 * about a file, a setting or a version is too often about something optional. */
static bool ask_last_lines(struct keel_case *c, struct keel_verdict *verdict)
{
    KEEL_EACH_CLUE (clue, c) {
        enum keel_role role = keel_role_of(clue);
        enum keel_class class = clue->rule->class;
        if ((role == ROLE_GUESS || role == ROLE_TOPIC) && clue->standing == STANDING_LIVE &&
            !keel_is_system(clue) && clue->line >= c->logs->sources.at[clue->source].lines &&
            class != CLASS_DATA_IO && class != CLASS_BAD_CONFIG && class != CLASS_VERSION_MISMATCH)
            return conclude(c, verdict, clue);
    }
    return false;
}

static void blame_slow(struct keel_case *c, struct keel_verdict *verdict, const struct keel_clue *gravest)
{
    keel_verdict_root(c, verdict, gravest);
    verdict->slow = true;
    KEEL_EACH_CLUE (clue, c) {
        if (clue->rule == gravest->rule && clue->process != KEEL_NONE)
            KEEL_PUSH(verdict->culprits, clue->process);
        if (clue->rule == gravest->rule && clue->word[W_HOST])
            KEEL_PUSH(verdict->hosts, clue->word[W_HOST]);
    }
}

/* What would be a matter of set-up at the start is none once the ranks have been working together. */
static void weigh_progress(const struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *root = verdict->chain.at[verdict->chain.count - 1];
    enum keel_role role = keel_role_of(root);
    if (verdict->class != CLASS_LINK_SETUP || (root->flags & LINE_KEEL) || !keel_had_advanced(c, root))
        return;
    if (root->rule == keel_rules_find(c->rules, "c10d.store-timeout")) {
        verdict->class = CLASS_COLLECTIVE_TIMEOUT;
    } else if (role == ROLE_LOST) {
        verdict->class = CLASS_UNKNOWN;
    } else if (role == ROLE_CAUSE || root->rule == keel_rules_find(c->rules, "topic.transport")) {
        verdict->rule = keel_rules_find(c->rules, "topic.transport-in-use");
        verdict->class = verdict->rule->class;
    }
}

/* Loading the model is when a host's memory runs out, and no other reason for a kill favours that moment. */
static void weigh_loading(const struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_rule *loading = keel_rules_find(c->rules, "training.loading"),
                           *progress = keel_rules_find(c->rules, "line.progress");
    const struct keel_clue *root = verdict->chain.at[verdict->chain.count - 1], *last = NULL;
    if (verdict->rule != keel_rules_find(c->rules, "signal.9") || (root->flags & LINE_KEEL))
        return;
    KEEL_EACH_CLUE (clue, c)
        if ((clue->rule == loading || clue->rule == progress) &&
            (keel_stands_above(c, clue, root) ||
             (clue->source == root->source && clue->line == root->line)) &&
            (!last || clue->rule == loading || keel_stands_above(c, last, clue)))
            last = clue;
    if (last && last->rule == loading) {
        verdict->rule = keel_rules_find(c->rules, "guess.killed-loading");
        verdict->class = verdict->rule->class;
    }
}

void keel_reach_verdict(struct keel_case *c, struct keel_verdict *verdict)
{
    static bool (*const questions[])(struct keel_case *, struct keel_verdict *) = {
        ask_keel,       ask_causes,     ask_accusers,    ask_exits,     ask_waits,   ask_endings,
        ask_lost_peers, ask_terminated, ask_other_signs, ask_restarted, ask_systems, ask_last_lines,
    };
    const struct keel_clue *slow = keel_find_slow(c);
    *verdict = (struct keel_verdict){.class = CLASS_NONE, .rule = keel_rules_of_class(c->rules, CLASS_NONE)};
    for (size_t i = 0; i < KEEL_COUNT_OF(questions) && !c->finished; i++) {
        if (questions[i](c, verdict)) {
            keel_deepen(c, verdict);
            keel_hear_complaints(c, verdict);
            keel_blame_settings(c, verdict);
            weigh_progress(c, verdict);
            weigh_loading(c, verdict);
            return;
        }
    }
    if (!ask_gradients(c, verdict) && slow)
        blame_slow(c, verdict, slow);
}
