/* Keel's jobs may share a log folder: LOGDIR/JOB/HOST, and the agents' own logs above those. Only the job
 * that ran last counts. */
#include "base/util.h"
#include "diagnose/case.h"

static bool is_agents_log(const struct keel_case *c, size_t source)
{
    return strstr(c->logs->sources.at[source].name, "ttp_log.log");
}

/* The last event, or the end of a later job that has none because its nodes never met. */
static const struct keel_clue *find_last_job(const struct keel_case *c)
{
    const struct keel_rule *job_ends = keel_rules_find(c->rules, "keel.job-ends");
    const struct keel_clue *event = NULL, *end = NULL;
    KEEL_EACH_CLUE (clue, c) {
        if ((clue->flags & LINE_KEEL) && (!event || clue->time > event->time))
            event = clue;
        if (clue->rule == job_ends && is_agents_log(c, (size_t)clue->source) &&
            (!end || clue->time > end->time))
            end = clue;
    }
    if (!event || !end || end->number[F_STATUS] == 0 || end->word[W_GROUP] == event->word[W_GROUP])
        return event ? event : end;
    KEEL_EACH_CLUE (clue, c) /* such as a lost node that had been trying to come back */
        if (clue->source == end->source && clue->time && clue->time <= event->time)
            return event;
    return end;
}

/* Whether the job's events leave its end unexplained, as after a signal or a start that failed. */
static bool ends_untold(const struct keel_case *c, int32_t job)
{
    const struct keel_rule *failed = keel_rules_find(c->rules, "keel.failed"),
                           *refused = keel_rules_find(c->rules, "keel.refused");
    int64_t fault = 0, recovery = 0;
    bool any = false, badly = false;
    KEEL_EACH_CLUE (clue, c) {
        if (!(clue->flags & LINE_KEEL) || clue->word[W_GROUP] != job)
            continue;
        any = true;
        badly |= clue->rule == failed || clue->rule == refused;
        fault = KEEL_GREATER(fault, clue->rule->role == ROLE_ACCUSE ? clue->time : 0);
        recovery = KEEL_GREATER(recovery, clue->rule->role == ROLE_RESTART ? clue->time : 0);
    }
    return !any || (badly && fault <= recovery);
}

/* By source, the line after which an agent's log is to be heard: INT32_MAX if it is of other jobs. */
static void find_words_on(struct keel_case *c, const struct keel_clue *last, struct keel_map *starts)
{
    const struct keel_rule *job_ends = keel_rules_find(c->rules, "keel.job-ends");
    const struct keel_clue *before = NULL;
    bool untold = ends_untold(c, last->word[W_GROUP]);
    KEEL_EACH_CLUE (clue, c) {
        if (clue->rule != job_ends)
            continue;
        bool heard = untold && clue->word[W_GROUP] == last->word[W_GROUP];
        int64_t line = !heard ? INT32_MAX : before && before->source == clue->source ? before->line : 0;
        int32_t *start = keel_map_at(starts, (uint64_t)clue->source + 1);
        *start = (int32_t)KEEL_LESSER(line, *start == KEEL_NONE ? INT32_MAX : *start);
        if (heard && !(last->flags & LINE_KEEL) && clue->number[F_STATUS] > 0) {
            clue->rule = keel_rule_of_status(c->rules, clue->number[F_STATUS]);
            clue->flags &= (uint16_t)~LINE_MILD;
        }
        before = clue;
    }
}

/* The agents' own logs mix all jobs. They and the agents' messages mostly say nothing that the events do not.
 */
static void drop_agents_words(struct keel_case *c, const struct keel_clue *last)
{
    struct keel_map starts = {0};
    bool any_events = false;
    find_words_on(c, last, &starts);
    KEEL_EACH_CLUE (clue, c)
        any_events |= (clue->flags & LINE_KEEL) != 0;
    KEEL_EACH_CLUE (clue, c) {
        int32_t start = keel_map_get(&starts, (uint64_t)clue->source + 1);
        bool retold = (last->flags & LINE_KEEL) &&
                      strncmp(clue->rule->id, "keel.said-", strlen("keel.said-")) == 0 &&
                      clue->rule->role != ROLE_RESTART && clue->rule->role != ROLE_ENDING;
        if (!is_agents_log(c, (size_t)clue->source) ? retold
            : start == KEEL_NONE                    ? any_events
                                                    : clue->line <= start) {
            clue->rule = keel_rules_find(c->rules, "line.seen");
            clue->standing = STANDING_DROPPED;
        }
    }
    keel_map_free(&starts);
}

void keel_keep_last_job(struct keel_case *c)
{
    const struct keel_clue *last = find_last_job(c);
    struct keel_map older = {0};
    if (!last)
        return;
    drop_agents_words(c, last);
    KEEL_EACH_CLUE (clue, c) {
        if (!(clue->flags & LINE_KEEL))
            continue;
        bool other = clue->word[W_GROUP] != last->word[W_GROUP];
        keel_map_agree(&older, (uint64_t)c->places[clue->source].folder, other);
        if (other)
            clue->standing = STANDING_DROPPED;
    }
    for (size_t i = 0; i < c->logs->sources.count; i++)
        c->places[i].superseded |=
            keel_map_get(&older, (uint64_t)c->places[i].folder) == true && !is_agents_log(c, i);
    keel_map_free(&older);
}
