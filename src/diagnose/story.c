/* The verdict in words. The terminal, --json and the page all show this one object. */
#include <stdlib.h>

#include "base/text.h"
#include "base/util.h"
#include "diagnose/verdict.h"

enum {
    FORMAT_VERSION = 1,
    MOST_EVIDENCE = 8,
    MOST_ALSO = 24,
    MOST_RUNS = 6,
    MOST_NAMED_HOSTS = 3,
    LONGEST_CAUSE = 200
};

struct story {
    const struct keel_case *c;
    const struct keel_verdict *verdict;
    json_t *root;
    KEEL_LIST(const struct keel_clue *) shown;
};

struct numbers {
    int32_t *at;
    size_t count, room;
};

static void append_text(struct story *story, const char *key, char *text)
{
    json_array_append_new(json_object_get(story->root, key), json_string(text));
    free(text);
}

static int compare_numbers(const void *left, const void *right)
{
    return *(const int32_t *)left - *(const int32_t *)right;
}

static int compare_names(const void *left, const void *right, void *names)
{
    return strverscmp(keel_names_text(names, *(const int32_t *)left),
                      keel_names_text(names, *(const int32_t *)right));
}

static void sort_unique(struct numbers *numbers)
{
    size_t kept = 0;
    if (numbers->count)
        qsort(numbers->at, numbers->count, sizeof *numbers->at, compare_numbers);
    KEEL_EACH (number, *numbers)
        if (*number >= 0 && (kept == 0 || numbers->at[kept - 1] != *number))
            numbers->at[kept++] = *number;
    numbers->count = kept;
}

/* "rank 3" or "ranks 0-2, 5", of sorted ranks. */
static void name_ranks(char *text, size_t size, const struct numbers *ranks)
{
    size_t i = 0;
    if (ranks->count)
        keel_append(text, size, ranks->count > 1 ? "ranks " : "rank ");
    for (int runs = 0; i < ranks->count && runs < MOST_RUNS; runs++, i++) {
        size_t first = i;
        while (i + 1 < ranks->count && ranks->at[i + 1] == ranks->at[i] + 1)
            i++;
        keel_append(text, size, "%s%d", runs ? ", " : "", ranks->at[first]);
        if (i > first)
            keel_append(text, size, "%s%d", i > first + 1 ? "-" : ", ", ranks->at[i]);
    }
    if (i < ranks->count)
        keel_append(text, size, " and %zu more", ranks->count - i);
}

char *keel_name_writer(const struct keel_case *c, int32_t process, int32_t host)
{
    const struct keel_process *p = process >= 0 ? &c->processes.at[process] : NULL;
    const char *name = keel_names_text(&c->logs->names, host || !p ? host : p->host),
               *on = *name ? " on " : "";
    if (p && p->rank >= 0)
        return keel_format("rank %d", p->rank);
    if (p && (p->pid >= 0 || p->local >= 0))
        return keel_format("%s %d%s%s", p->pid >= 0 ? "pid" : "local rank", p->pid >= 0 ? p->pid : p->local,
                           on, name);
    return keel_format("%s", name);
}

/* A rule's own words, or else those of its class. */
static const char *says(const struct keel_case *c, const struct keel_rule *rule)
{
    return rule->says    ? rule->says
           : rule->users ? rule->id
                         : keel_rules_of_class(c->rules, rule->class)->says;
}

static json_t *describe_clue(const struct keel_case *c, const struct keel_clue *clue)
{
    char *who = keel_name_writer(c, clue->process, clue->word[W_HOST]);
    json_t *entry =
        json_pack("{ss sI ss si ss ss ss}", "file", c->logs->sources.at[clue->source].name, "line",
                  (json_int_t)clue->line, "text", clue->text, "match_at", (int)clue->focus, "rule",
                  clue->rule->id, "who", who, "says", says(c, keel_meaning_of(c, clue)));
    free(who);
    return entry;
}

static void show(struct story *story, const struct keel_clue *clue)
{
    KEEL_EACH (shown, story->shown)
        if (clue && (*shown)->source == clue->source && (*shown)->line == clue->line)
            return;
    if (!clue || story->shown.count == MOST_EVIDENCE)
        return;
    KEEL_PUSH(story->shown, clue);
    json_array_append_new(json_object_get(story->root, "evidence"), describe_clue(story->c, clue));
}

static void add_step(struct story *story, const char *who, const char *what)
{
    json_array_append_new(json_object_get(story->root, "chain"),
                          json_pack("{ss ss}", "who", who, "what", what));
}

static bool is_effect(const struct keel_clue *clue)
{
    enum keel_role role = keel_role_of(clue);
    return role == ROLE_WAIT || role == ROLE_LOST || role == ROLE_STOP;
}

/* One step for all the ranks whose lines have this role. */
static void add_effect(struct story *story, enum keel_role role)
{
    const struct keel_case *c = story->c;
    const struct keel_clue *first = NULL;
    struct numbers ranks = {0};
    char who[128] = "";
    KEEL_EACH_CLUE (clue, c) {
        bool had_ended = role == ROLE_STOP && clue->process >= 0 &&
                         (c->processes.at[clue->process].gave_up || c->processes.at[clue->process].exit);
        if (keel_role_of(clue) != role || clue->standing > STANDING_SECONDARY || had_ended)
            continue;
        first = first && !keel_precedes(c, clue, first) ? first : clue;
        KEEL_PUSH(ranks, keel_rank_of(c, clue));
    }
    sort_unique(&ranks);
    name_ranks(who, sizeof who, &ranks);
    if (first && (role != ROLE_STOP || ranks.count || story->shown.count == 0)) {
        add_step(story, who,
                 says(c, role == ROLE_STOP ? keel_rules_find(c->rules, "launcher.stopped") : first->rule));
        if (role != ROLE_STOP || story->shown.count == 0)
            show(story, first);
    }
    free(ranks.at);
}

/* The lines that tie the culprit to the verdict: its last words, its end, and what gave its rank. */
static void show_culprit(struct story *story, const struct keel_process *culprit)
{
    const struct keel_clue *root = story->verdict->chain.at[story->verdict->chain.count - 1];
    if (is_effect(root))
        show(story, culprit->gave_up ? culprit->gave_up : culprit->last);
    show(story, culprit->exit);
    if (root->number[F_RANK] == KEEL_NONE && !culprit->exit)
        show(story, culprit->named_by);
}

static void tell_chain(struct story *story, const char *culprits)
{
    const struct keel_case *c = story->c;
    const struct keel_verdict *verdict = story->verdict;
    const struct keel_rule *told = NULL;
    for (size_t i = verdict->chain.count; i-- > 0;) {
        const struct keel_clue *clue = verdict->chain.at[i];
        const struct keel_rule *rule =
            i + 1 == verdict->chain.count ? verdict->rule : keel_meaning_of(c, clue);
        if (is_effect(clue))
            continue;
        char *who = keel_name_writer(c, clue->process, clue->word[W_HOST]);
        bool of_culprits =
            *culprits && !keel_is_system(clue) && rule->blames == BLAMES_SELF && rule->role != ROLE_ACCUSE;
        if (!told || says(c, told) != says(c, rule))
            add_step(story, of_culprits ? culprits : who, says(c, told = rule));
        show(story, clue);
        free(who);
    }
    if (verdict->grounds && verdict->culprits.count)
        add_step(story, culprits, verdict->grounds->says);
    for (size_t i = 0; i < verdict->culprits.count && i < 2; i++)
        show_culprit(story, &c->processes.at[verdict->culprits.at[i]]);
    if (verdict->class == CLASS_NONE || verdict->slow)
        return;
    add_effect(story, ROLE_WAIT);
    add_effect(story, ROLE_LOST);
    add_effect(story, ROLE_STOP);
    KEEL_EACH_CLUE (clue, c) /* a kernel's or a device's word on the same fault */
        if (keel_is_system(clue) && clue->standing == STANDING_LIVE && clue->rule->role == ROLE_CAUSE &&
            clue->rule->class == verdict->class && story->shown.count < MOST_EVIDENCE / 2)
            show(story, clue);
}

/* Sets root_ranks and root_hosts, and names them in `ranks_text` and `text`. */
static void tell_culprits(struct story *story, char *ranks_text, char *text, size_t size)
{
    const struct keel_case *c = story->c;
    const struct keel_verdict *verdict = story->verdict;
    struct numbers ranks = {0}, hosts = {0};
    KEEL_EACH (process, verdict->culprits) {
        KEEL_PUSH(ranks, c->processes.at[*process].rank);
        KEEL_PUSH(hosts, c->processes.at[*process].host ? c->processes.at[*process].host : KEEL_NONE);
    }
    KEEL_EACH (host, verdict->hosts)
        KEEL_PUSH(hosts, *host);
    sort_unique(&ranks);
    if (hosts.count)
        qsort_r(hosts.at, hosts.count, sizeof *hosts.at, compare_names, &c->logs->names);
    name_ranks(ranks_text, size, &ranks);
    keel_append(text, size, "%s", verdict->alike ? "all ranks alike" : ranks_text);
    KEEL_EACH (rank, ranks)
        json_array_append_new(json_object_get(story->root, "root_ranks"), json_integer(*rank));
    json_t *named = json_object_get(story->root, "root_hosts");
    KEEL_EACH (host, hosts) {
        if (*host <= 0 || (host > hosts.at && host[-1] == *host))
            continue;
        const char *name = keel_names_text(&c->logs->names, *host);
        size_t before = json_array_size(named);
        json_array_append_new(named, json_string(name));
        if (before <= MOST_NAMED_HOSTS)
            keel_append(text, size, "%s%.48s",
                        before  ? ", "
                        : *text ? " on "
                                : "",
                        before < MOST_NAMED_HOSTS ? name : "...");
    }
    if (verdict->culprits.count == 1 && c->processes.at[verdict->culprits.at[0]].device >= 0)
        keel_append(text, size, "%sdevice %d", *text ? ", " : "",
                    c->processes.at[verdict->culprits.at[0]].device);
    free(ranks.at);
    free(hosts.at);
}

/* Where waits led to the culprit, the grounds are the finding; else the root's own rule is. */
static const struct keel_rule *headline_rule(const struct keel_verdict *verdict)
{
    bool waited = verdict->chain.count && is_effect(verdict->chain.at[verdict->chain.count - 1]);
    bool found = verdict->culprits.count || verdict->class != verdict->rule->class;
    return waited && verdict->grounds && found ? verdict->grounds : verdict->rule;
}

/* An exception that no rule knows says it best itself. */
static char *name_cause(const struct keel_case *c, const struct keel_verdict *verdict)
{
    const struct keel_clue *root = verdict->chain.count ? verdict->chain.at[verdict->chain.count - 1] : NULL;
    if (!root || root->rule->role != ROLE_ERROR || root->rule->says)
        return keel_format(
            "%s%s", says(c, headline_rule(verdict)),
            verdict->class == CLASS_UNKNOWN && !verdict->rule->users ? "; the logs do not say why" : "");
    const char *message = root->text + root->focus;
    return keel_printable(message, strnlen(message, LONGEST_CAUSE));
}

static void tell_advice(struct story *story)
{
    const struct keel_verdict *verdict = story->verdict;
    const char *first = headline_rule(verdict)->advice, *own = verdict->rule->advice;
    const char *second = own && own != first ? own
                         : first             ? ""
                                             : keel_rules_of_class(story->c->rules, verdict->class)->advice;
    char *advice = keel_format("%s%s%s", first ? first : "", first && *second ? " " : "", second);
    json_object_set_new(story->root, "advice", json_string(advice));
    free(advice);
}

static void tell_missing(struct story *story)
{
    const struct keel_case *c = story->c;
    const struct keel_verdict *verdict = story->verdict;
    const struct keel_clue *root = verdict->chain.count ? verdict->chain.at[verdict->chain.count - 1] : NULL;
    bool has_system_log = false, has_job_log = false,
         unexplained = root && keel_role_of(root) != ROLE_CAUSE && keel_role_of(root) != ROLE_ERROR &&
                       keel_role_of(root) != ROLE_ENDING && keel_role_of(root) != ROLE_HINT;
    struct numbers unseen = {0};
    char names[128] = "";
    KEEL_EACH_CLUE (clue, c) {
        has_system_log |= keel_is_system(clue);
        has_job_log |= !keel_is_system(clue);
    }
    KEEL_EACH (process, c->processes)
        if (!process->seen && unexplained)
            KEEL_PUSH(unseen, process->rank);
    sort_unique(&unseen);
    name_ranks(names, sizeof names, &unseen);
    if (unseen.count)
        append_text(story, "missing", keel_format("the output of %s", names));
    if (!has_job_log && has_system_log)
        append_text(story, "missing", keel_format("the job's own output"));
    if (unexplained && !verdict->slow && !has_system_log && verdict->class != CLASS_COLLECTIVE_MISMATCH)
        append_text(story, "missing",
                    keel_format("the kernel's log (dmesg -T) of %s",
                                verdict->culprits.count ? "the culprit's host" : "every host"));
    if (unexplained && !verdict->culprits.count && c->world == 0 && has_job_log)
        append_text(story, "missing",
                    keel_format("output labelled by rank (srun -l, mpirun --tag-output, torchrun --tee 3)"));
    free(unseen.at);
}

static void tell_also(struct story *story)
{
    static const char *const standings[] = {"", "a consequence", "survived", "at another time"};
    struct keel_map told = {0};
    json_t *also = json_object_get(story->root, "also");
    KEEL_EACH (clue, story->shown)
        *keel_map_at(&told, (uintptr_t)(*clue)->rule) = 0;
    for (int standing = STANDING_LIVE; standing <= STANDING_STALE; standing++) {
        KEEL_EACH_CLUE (clue, story->c) {
            enum keel_role role = keel_role_of(clue);
            bool notable = role == ROLE_CAUSE || role == ROLE_HINT || role == ROLE_NOTICE ||
                           role == ROLE_ENDING || (role == ROLE_ERROR && standing != STANDING_SECONDARY);
            if (!notable || clue->standing != standing || json_array_size(also) == MOST_ALSO ||
                ++*keel_map_at(&told, (uintptr_t)clue->rule) > 0)
                continue;
            json_t *entry = describe_clue(story->c, clue);
            json_object_set_new(entry, "standing", json_string(standings[standing]));
            json_array_append_new(also, entry);
        }
    }
    keel_map_free(&told);
}

static void tell_input(struct story *story)
{
    const struct keel_case *c = story->c;
    json_int_t files = 0, lines = 0, bytes = 0;
    for (size_t i = 0; i < c->logs->sources.count; i++) {
        const struct keel_source *source = &c->logs->sources.at[i];
        const char *reason = c->places[i].superseded ? "of an earlier attempt or job" : source->problem;
        files += source->bytes > 0 || !source->problem;
        lines += source->lines;
        bytes += source->bytes;
        if (reason)
            json_array_append_new(json_object_get(story->root, "not_read"),
                                  json_pack("{ss ss}", "file", source->name, "reason", reason));
    }
    json_object_set_new(story->root, "read",
                        json_pack("{sI sI sI}", "files", files, "lines", lines, "bytes", bytes));
    KEEL_EACH (note, c->notes)
        append_text(story, "notes", keel_format("%s", *note));
    if (c->logs->overflowed)
        append_text(story, "notes",
                    keel_format("The logs hold too many different errors to keep; some were left out."));
    if (story->verdict->class == CLASS_NONE && !c->finished)
        append_text(story, "notes",
                    keel_format("Nothing says that the job finished, either: it may still run, or hang."));
}

json_t *keel_tell_story(const struct keel_case *c, const struct keel_verdict *verdict)
{
    char ranks[320] = "", culprit[320] = "";
    char *cause = name_cause(c, verdict);
    struct story story = {.c = c, .verdict = verdict};
    story.root =
        json_pack("{si ss s[] s[] ss ss ss ss sb s[] s[] ss s[] s[] s[] s[]}", "version", FORMAT_VERSION,
                  "class", keel_class_names[verdict->class], "root_ranks", "root_hosts", "summary", "",
                  "culprit", "", "cause", cause, "rule", verdict->rule->id, "slow", verdict->slow, "chain",
                  "evidence", "advice", "", "missing", "also", "notes", "not_read");
    tell_culprits(&story, ranks, culprit, sizeof culprit);
    char *summary = keel_format("%s%s%s", culprit, *culprit ? ": " : "", cause);
    json_object_set_new(story.root, "summary", json_string(summary));
    json_object_set_new(story.root, "culprit", json_string(culprit));
    free(summary);
    free(cause);
    tell_chain(&story, verdict->alike ? "all ranks" : ranks);
    tell_advice(&story);
    tell_missing(&story);
    tell_also(&story);
    tell_input(&story);
    free(story.shown.at);
    return story.root;
}
