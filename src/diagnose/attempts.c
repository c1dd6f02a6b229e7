/* A job that was started again leaves its earlier failures in the logs. Only the last attempt counts. */
#include <stdlib.h>

#include "base/util.h"
#include "diagnose/case.h"

static void drop_superseded_files(struct keel_case *c)
{
    struct keel_map newest = {0};
    size_t count = c->logs->sources.count;
    for (size_t i = 0; i < count; i++) {
        int32_t *attempt = keel_map_at(&newest, c->places[i].series);
        if (c->places[i].series && c->logs->sources.at[i].bytes > 0)
            *attempt = KEEL_GREATER(*attempt, c->places[i].attempt);
    }
    for (size_t i = 0; i < count; i++)
        c->places[i].superseded =
            c->places[i].series && c->places[i].attempt < keel_map_get(&newest, c->places[i].series);
    keel_map_free(&newest);
}

/* Each of Keel's nodes has a folder. One that did not see the last recovery had been lost before it. */
static void drop_replaced_keel_nodes(struct keel_case *c)
{
    const struct keel_rule *recovered = keel_rules_find(c->rules, "keel.recovered");
    struct keel_map steps = {0}; /* of each folder's last recovery, from 1; 0 for none */
    int32_t newest = 0;
    KEEL_EACH_CLUE (clue, c) {
        const struct keel_place *place = &c->places[clue->source];
        if (!(clue->flags & LINE_KEEL) || place->superseded || clue->standing == STANDING_DROPPED)
            continue;
        int32_t *step = keel_map_at(&steps, (uint64_t)place->folder);
        bool counts = clue->rule == recovered && clue->number[F_SEQ] < INT32_MAX;
        *step = KEEL_GREATER(*step, counts ? clue->number[F_SEQ] + 1 : 0);
        newest = KEEL_GREATER(newest, *step);
    }
    for (size_t i = 0; i < c->logs->sources.count; i++) {
        int32_t step = keel_map_get(&steps, (uint64_t)c->places[i].folder);
        c->places[i].superseded |= step != KEEL_NONE && step < newest;
    }
    keel_map_free(&steps);
}

static bool is_ending(const struct keel_clue *clue)
{
    return clue->rule->role == ROLE_EXIT || clue->rule->role == ROLE_ENDING ||
           clue->rule->role == ROLE_SUCCESS;
}

/* Launchers in containers have one pid. Their closing summaries show that each failure is another host's. */
static bool each_host_failed_once(const struct keel_case *c, size_t start, size_t end)
{
    const struct keel_rule *failed = keel_rules_find(c->rules, "torchrun.failed");
    const struct keel_rule *summary = keel_rules_find(c->rules, "torchrun.summary-exit");
    struct keel_map hosts = {0};
    size_t failures = 0;
    for (size_t i = start; i < end; i++) {
        failures += c->clues.at[i]->rule == failed ? c->clues.at[i]->count : 0;
        if (c->clues.at[i]->rule == summary && c->clues.at[i]->word[W_HOST])
            *keel_map_at(&hosts, (uint64_t)c->clues.at[i]->word[W_HOST]) = true;
    }
    bool once = failures <= hosts.count;
    keel_map_free(&hosts);
    return once;
}

/* torchrun restarts its workers in silence. It shows in a launcher that reports a failure and carries on. */
static size_t find_silent_restart(const struct keel_case *c, size_t start, size_t end)
{
    const struct keel_rule *failed = keel_rules_find(c->rules, "torchrun.failed");
    const struct keel_rule *gave_up = keel_rules_find(c->rules, "torchrun.gave-up");
    const struct keel_rule *finished = keel_rules_find(c->rules, "torchrun.finished");
    struct keel_map reports = {0};
    size_t cut = start, open = start; /* `open` follows a failure that may have been the end */
    bool carried_on = false, apart = each_host_failed_once(c, start, end);
    for (size_t i = start; i < end; i++) {
        const struct keel_clue *clue = c->clues.at[i];
        bool advances = clue->rule->role == ROLE_FACT && clue->number[F_DONE] >= 0 && open > start &&
                        clue->line - clue->number[F_DONE] > c->clues.at[open - 1]->line;
        open = clue->rule == gave_up ? start : open;
        carried_on = open > start && (carried_on || advances || clue->rule == finished);
        if (clue->rule != failed)
            continue;
        cut = carried_on ? open : cut;
        carried_on = false;
        open = i + 1;
        if (clue->number[F_LAUNCHER] == KEEL_NONE || apart)
            continue;
        uint64_t launcher = keel_mix((uint64_t)clue->number[F_LAUNCHER], (uint64_t)clue->number[F_TASK]);
        int32_t *before = keel_map_at(&reports, keel_mix(launcher, (uint64_t)clue->word[W_HOST]));
        if (*before != KEEL_NONE)
            cut = KEEL_GREATER(cut, (size_t)*before + 1);
        *before = (int32_t)i;
    }
    keel_map_free(&reports);
    return carried_on ? open : cut;
}

/* A job that is requeued goes on in the same file: it ends, says that it resumes, and advances. */
static size_t find_resumption(const struct keel_case *c, size_t start, size_t end)
{
    const struct keel_rule *resumes = keel_rules_find(c->rules, "training.resumes"),
                           *progress = keel_rules_find(c->rules, "line.progress");
    size_t cut = start, resumed = start;
    bool ended = false;
    for (size_t i = start; i < end; i++) {
        const struct keel_clue *clue = c->clues.at[i];
        ended |= is_ending(clue);
        resumed = ended && clue->rule == resumes ? i : resumed;
        cut = clue->rule == progress ? resumed : cut;
    }
    return cut;
}

static void drop_before_restart(struct keel_case *c, size_t start, size_t end)
{
    size_t silent = find_silent_restart(c, start, end), resumed = find_resumption(c, start, end);
    size_t cut = KEEL_GREATER(silent, resumed);
    bool ended = false;
    for (size_t i = start; i < end; i++) {
        const struct keel_clue *clue = c->clues.at[i];
        bool restarts = clue->rule->role == ROLE_RESTART || (clue->rule->role == ROLE_START && ended);
        ended = !restarts && (ended || is_ending(clue));
        bool took_place = clue->rule->firm || c->clues.at[end - 1]->line != clue->line;
        if (restarts && !(clue->flags & LINE_CANN) && took_place)
            cut = KEEL_GREATER(cut, i);
    }
    for (size_t i = start; i < cut; i++) /* Keel's other ranks carry on, and stay who they were */
        if (!(c->clues.at[i]->flags & LINE_KEEL) || c->clues.at[i]->rule->role != ROLE_FACT)
            c->clues.at[i]->standing = STANDING_DROPPED;
}

static uint64_t cann_key(const struct keel_case *c, const struct keel_clue *clue, enum keel_number field)
{
    uint64_t where =
        clue->word[W_HOST] ? (uint64_t)clue->word[W_HOST] : ~(uint64_t)c->places[clue->source].folder;
    return keel_mix(keel_mix(where, field), (uint64_t)clue->number[field]);
}

static void keep_latest(const struct keel_case *c, struct keel_map *map, uint64_t key, size_t index)
{
    int32_t *latest = keel_map_at(map, key);
    if (*latest == KEEL_NONE || c->clues.at[*latest]->time < c->clues.at[index]->time)
        *latest = (int32_t)index;
}

/* CANN writes a process's starts and its errors to different files, so here times must decide. */
static void drop_before_cann_restart(struct keel_case *c)
{
    struct keel_map starts = {0}, restarts = {0};
    for (size_t i = 0; i < c->clues.count; i++) {
        const struct keel_clue *clue = c->clues.at[i];
        enum keel_role role = clue->rule->role;
        if (!(clue->flags & LINE_CANN) || (role != ROLE_START && role != ROLE_RESTART))
            continue;
        uint64_t key = cann_key(c, clue, F_PID);
        int32_t before = keel_map_get(&starts, key);
        if (role == ROLE_START)
            keep_latest(c, &starts, key, i);
        if (role == ROLE_RESTART || before != KEEL_NONE)
            keep_latest(c, &restarts, key, role == ROLE_START ? (size_t)keel_map_get(&starts, key) : i);
    }
    KEEL_EACH_CLUE (clue, c) {
        int32_t index =
            clue->flags & LINE_CANN ? keel_map_get(&restarts, cann_key(c, clue, F_PID)) : KEEL_NONE;
        if (index != KEEL_NONE && clue == c->clues.at[index] && clue->rule->role == ROLE_START)
            clue->flags |= LINE_STARTS_AGAIN;
        if (index == KEEL_NONE || clue->time >= c->clues.at[index]->time)
            continue;
        /* A process that starts afresh may come back as another rank; one that resumes does not. */
        if (clue->rule->role != ROLE_FACT || c->clues.at[index]->rule->role == ROLE_START)
            clue->standing = STANDING_DROPPED;
    }
    keel_map_free(&starts);
    keel_map_free(&restarts);
}

static bool claims_device(const struct keel_clue *clue)
{
    return (clue->flags & LINE_CANN) && clue->rule->role == ROLE_FACT && clue->number[F_DEVICE] >= 0 &&
           clue->number[F_MEMBER] >= 0;
}

/* A device belongs to the process that claimed it last, once the one before has fallen silent. */
static void drop_replaced_processes(struct keel_case *c)
{
    struct keel_map owners = {0}, last_words = {0}, replaced = {0};
    for (size_t i = 0; i < c->clues.count; i++) {
        if (claims_device(c->clues.at[i]))
            keep_latest(c, &owners, cann_key(c, c->clues.at[i], F_DEVICE), i);
        if (c->clues.at[i]->flags & LINE_CANN)
            keep_latest(c, &last_words, cann_key(c, c->clues.at[i], F_PID), i);
    }
    KEEL_EACH_CLUE (clue, c) {
        if (!claims_device(clue))
            continue;
        const struct keel_clue *owner = c->clues.at[keel_map_get(&owners, cann_key(c, clue, F_DEVICE))];
        const struct keel_clue *last = c->clues.at[keel_map_get(&last_words, cann_key(c, clue, F_PID))];
        if (owner->number[F_PID] != clue->number[F_PID] && owner->word[W_SERVER] == clue->word[W_SERVER] &&
            last->time < owner->time)
            *keel_map_at(&replaced, cann_key(c, clue, F_PID)) = true;
    }
    KEEL_EACH_CLUE (clue, c)
        if ((clue->flags & LINE_CANN) && keel_map_get(&replaced, cann_key(c, clue, F_PID)) == true)
            clue->standing = STANDING_DROPPED;
    keel_map_free(&owners);
    keel_map_free(&last_words);
    keel_map_free(&replaced);
}

static bool is_record(const struct keel_clue *clue)
{
    return (clue->flags & LINE_KEEL) && strncmp(clue->rule->id, "keel.record", strlen("keel.record")) == 0;
}

/* Nodes may share a host, and so a place's folder. */
static uint64_t directory_of(const struct keel_case *c, const struct keel_clue *clue)
{
    const char *name = c->logs->sources.at[clue->source].name, *slash = strrchr(name, '/');
    return keel_hash(name, slash ? (size_t)(slash - name) : 0);
}

/* Records show a moment. They count until the node has newer ones or has seen the job get on; and waits
 * for a rank that has declared long work are no failure. */
static void drop_outdated_keel_records(struct keel_case *c)
{
    const struct keel_rule *busy = keel_rules_find(c->rules, "keel.record.busy");
    struct keel_map latest = {0};
    bool excused = false;
    for (size_t i = 0; i < c->clues.count; i++) {
        const struct keel_clue *clue = c->clues.at[i];
        bool got_on = clue->rule->role == ROLE_RESTART || clue->rule->role == ROLE_SUCCESS;
        if (is_record(clue) || (got_on && (clue->flags & LINE_KEEL)))
            keep_latest(c, &latest, directory_of(c, clue), i);
    }
    KEEL_EACH_CLUE (clue, c) {
        struct keel_place *place = &c->places[clue->source];
        if (is_record(clue))
            place->superseded |= clue->time < c->clues.at[keel_map_get(&latest, directory_of(c, clue))]->time;
        excused |= clue->rule == busy && !place->superseded;
    }
    KEEL_EACH_CLUE (clue, c)
        if (excused && is_record(clue) && clue->rule->role == ROLE_WAIT)
            clue->rule = keel_rules_find(c->rules, "keel.record");
    keel_map_free(&latest);
}

void keel_keep_last_attempt(struct keel_case *c)
{
    drop_superseded_files(c);
    keel_keep_last_job(c);
    drop_replaced_keel_nodes(c);
    drop_outdated_keel_records(c);
    KEEL_EACH_CLUE (clue, c)
        if (c->places[clue->source].superseded)
            clue->standing = STANDING_DROPPED;
    size_t failures = keel_case_sweep(c);
    for (size_t start = 0, end; start < c->clues.count; start = end)
        drop_before_restart(c, start, end = keel_stream_end(c, start));
    drop_replaced_processes(c);
    drop_before_cann_restart(c);
    if (failures + keel_case_sweep(c) > 0)
        KEEL_PUSH(c->notes,
                  keel_format("Only the last attempt counts: errors of earlier ones were left out."));
}
