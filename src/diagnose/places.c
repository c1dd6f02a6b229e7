/* Put the clues in order, and give each the host and the numbers that its file implies. */
#include <stdlib.h>

#include "diagnose/case.h"

static int compare_sources(const void *left, const void *right, void *context)
{
    const struct keel_place *places = context;
    int32_t i = *(const int32_t *)left, j = *(const int32_t *)right;
    if (places[i].stream != places[j].stream)
        return places[i].stream - places[j].stream;
    return places[i].rotation != places[j].rotation ? places[j].rotation - places[i].rotation : i - j;
}

static void list_clues(struct keel_case *c)
{
    size_t count = c->logs->sources.count;
    int32_t *order = keel_allocate(count, sizeof *order);
    for (size_t i = 0; i < count; i++)
        order[i] = (int32_t)i;
    qsort_r(order, count, sizeof *order, compare_sources, c->places);
    for (size_t i = 0; i < count; i++) {
        KEEL_EACH (clue, c->logs->sources.at[order[i]].clues) {
            clue->source = order[i];
            KEEL_PUSH(c->clues, clue);
        }
    }
    free(order);
}

/* One program prints "gn-31", another "gn-31.example.org". */
static int32_t short_name(struct keel_names *names, int32_t host)
{
    const char *text = keel_names_text(names, host), *dot = strchr(text, '.');
    return dot && keel_is_letter(*text) ? keel_names_add(names, text, (size_t)(dot - text)) : host;
}

/* Whether a clue names the host on which its file was written. */
static bool names_own_host(const struct keel_clue *clue)
{
    return clue->word[W_HOST] && ((clue->flags & LINE_OWN_HOST) || clue->number[F_LOCAL] >= 0);
}

static bool places_rank_elsewhere(const struct keel_clue *clue, const struct keel_place *place)
{
    return clue->rule->role == ROLE_EXIT && clue->number[F_RANK] >= 0 && clue->word[W_HOST] &&
           clue->word[W_HOST] != place->host;
}

/* A folder's name is the user's name for a host, and wins; a file's name is a guess, and yields. */
static void unify_names(struct keel_case *c)
{
    struct keel_map inside = {0}, better = {0};
    KEEL_EACH_CLUE (clue, c) {
        const struct keel_place *place = &c->places[clue->source];
        if (place->host_from_folder && (clue->flags & LINE_SYSTEM) && (clue->flags & LINE_OWN_HOST))
            clue->word[W_HOST] = place->host;
        else if (place->host && names_own_host(clue))
            keel_map_agree(&inside, (uint64_t)place->host, clue->word[W_HOST]);
        else if (place->host && !place->host_from_folder && places_rank_elsewhere(clue, place))
            *keel_map_at(&inside, (uint64_t)place->host) = KEEL_AMBIGUOUS;
    }
    for (size_t i = 0; i < c->logs->sources.count; i++) {
        struct keel_place *place = &c->places[i];
        int32_t own = place->host ? keel_map_get(&inside, (uint64_t)place->host) : KEEL_NONE;
        if (own > 0 && place->host_from_folder)
            keel_map_agree(&better, (uint64_t)own, place->host);
        else if (own != KEEL_NONE)
            place->host = own > 0 ? own : 0;
    }
    KEEL_EACH_CLUE (clue, c) {
        int32_t name = clue->word[W_HOST] ? keel_map_get(&better, (uint64_t)clue->word[W_HOST]) : KEEL_NONE;
        if (name > 0)
            clue->word[W_HOST] = name;
        else if (name == KEEL_AMBIGUOUS && c->places[clue->source].host_from_folder) /* all are "localhost" */
            clue->word[W_HOST] = c->places[clue->source].host;
    }
    keel_map_free(&inside);
    keel_map_free(&better);
}

/* A file that only ever names one host as its own is that host's, unless a launcher merged many into it. */
static void find_host_of_stream(struct keel_case *c, size_t start, size_t end)
{
    int32_t only = 0;
    for (size_t i = start; i < end; i++) {
        const struct keel_clue *clue = c->clues.at[i];
        if (clue->number[F_TASK] >= 0 || (only && clue->word[W_HOST] && clue->word[W_HOST] != only))
            return;
        if (names_own_host(clue))
            only = clue->word[W_HOST];
    }
    for (size_t i = start; i < end; i++)
        if (!c->places[c->clues.at[i]->source].host)
            c->places[c->clues.at[i]->source].host = only;
}

static void default_to(int32_t *number, int32_t value)
{
    if (*number == KEEL_NONE)
        *number = value;
}

static void apply_place(struct keel_clue *clue, const struct keel_place *place)
{
    if (!clue->word[W_HOST] && !(clue->flags & LINE_KEEL))
        clue->word[W_HOST] = place->host;
    /* A device's log has the pid of a process on the device; the file's name has the host's. */
    if (place->pid != KEEL_NONE && (clue->flags & LINE_CANN))
        clue->number[F_PID] = place->pid;
    if (place->device != KEEL_NONE)
        clue->number[F_DEVICE] = place->device;
    /* A launcher's words about its other children may stand in a rank's file. */
    if (clue->rule->role == ROLE_EXIT || clue->rule->role == ROLE_STOP || keel_is_system(clue))
        return;
    if (clue->number[F_LOCAL] == KEEL_NONE)
        default_to(&clue->number[F_RANK], place->rank);
    default_to(&clue->number[F_LOCAL], place->local);
}

/* A renamed plog has lost the pid in its name, and that in its lines may be a container's, which others have
 * too. If two files give one pid different ranks, each file stands for a process. */
static void separate_namesakes(struct keel_case *c)
{
    struct keel_map members = {0}, shared = {0};
    KEEL_EACH_CLUE (clue, c) {
        if (!(clue->flags & LINE_CANN) || clue->rule->role != ROLE_FACT || clue->number[F_SIZE] < 0 ||
            !clue->word[W_GROUP])
            continue;
        uint64_t pid = keel_mix((uint64_t)clue->word[W_HOST], (uint64_t)clue->number[F_PID]);
        uint64_t key = keel_mix(pid, (uint64_t)clue->word[W_GROUP]);
        keel_map_agree(&members, key, clue->number[F_MEMBER]);
        if (keel_map_get(&members, key) == KEEL_AMBIGUOUS && c->places[clue->source].pid == KEEL_NONE)
            *keel_map_at(&shared, pid) = true;
    }
    KEEL_EACH_CLUE (clue, c)
        if (keel_map_get(&shared, keel_mix((uint64_t)clue->word[W_HOST], (uint64_t)clue->number[F_PID])) ==
            true)
            clue->number[F_PID] = INT32_MAX - clue->source;
    keel_map_free(&members);
    keel_map_free(&shared);
}

void keel_settle_places(struct keel_case *c)
{
    list_clues(c);
    KEEL_EACH_CLUE (clue, c) {
        clue->word[W_HOST] = short_name(&c->logs->names, clue->word[W_HOST]);
        if (clue->number[F_PID] == 0) /* mpirun prints this when it has forgotten */
            clue->number[F_PID] = KEEL_NONE;
    }
    unify_names(c);
    for (size_t start = 0, end; start < c->clues.count; start = end)
        find_host_of_stream(c, start, end = keel_stream_end(c, start));
    KEEL_EACH_CLUE (clue, c) {
        apply_place(clue, &c->places[clue->source]);
        for (enum keel_number f = F_RANK; f <= F_MEMBER; f++)
            clue->number[f] = clue->number[f] < KEEL_MOST_RANKS ? clue->number[f] : KEEL_NONE;
    }
    separate_namesakes(c);
}
