/* The data behind the page's two pictures. A large job shows its culprits and the first of the rest. */
#include <stdlib.h>

#include "diagnose/verdict.h"

enum { MOST_LANES = 32, MOST_MARKS = 24, MOST_EDGES = 96 };

struct charts {
    const struct keel_case *c;
    struct keel_map lane_of, culprits;
    json_t *lanes;
    size_t hidden;
};

static uint64_t lane_key(int32_t process, int32_t host)
{
    return process >= 0 ? keel_mix(1, (uint64_t)process) : keel_mix(2, (uint64_t)host);
}

/* The lane's index, or KEEL_AMBIGUOUS if there was no room for it. */
static int32_t open_lane(struct charts *charts, int32_t process, int32_t host)
{
    const struct keel_case *c = charts->c;
    int32_t *index = keel_map_at(&charts->lane_of, lane_key(process, host));
    if (*index != KEEL_NONE)
        return *index;
    if (json_array_size(charts->lanes) == MOST_LANES) {
        charts->hidden++;
        return *index = KEEL_AMBIGUOUS;
    }
    const struct keel_process *p = process >= 0 ? &c->processes.at[process] : NULL;
    char *who = keel_name_writer(c, process, host);
    json_array_append_new(charts->lanes,
                          json_pack("{ss ss si sb sb s[]}", "who", *who ? who : "unlabelled", "host",
                                    keel_names_text(&c->logs->names, p && p->rank >= 0 ? p->host : 0), "rank",
                                    p ? p->rank : KEEL_NONE, "culprit",
                                    keel_map_get(&charts->culprits, lane_key(process, host)) == true, "waits",
                                    p && p->gave_up, "marks"));
    free(who);
    return *index = (int32_t)json_array_size(charts->lanes) - 1;
}

static const char *kind_of(const struct keel_case *c, const struct keel_verdict *verdict,
                           const struct keel_clue *clue)
{
    enum keel_role role = keel_role_of(clue);
    if (role == ROLE_WAIT || role == ROLE_LOST)
        return clue->standing <= STANDING_SECONDARY ? "wait" : NULL;
    if (role == ROLE_STOP || clue->rule->role == ROLE_EXIT)
        return "end";
    KEEL_EACH (link, verdict->chain)
        if ((*link)->rule == clue->rule && (*link)->standing == clue->standing)
            return "cause";
    if (clue->process >= 0 && c->processes.at[clue->process].last == clue && role == ROLE_FACT)
        return "last";
    bool notable = keel_tells_of_failure(clue) || role == ROLE_HINT || role == ROLE_NOTICE;
    return notable && clue->standing != STANDING_STALE ? "other" : NULL;
}

static void add_marks(struct charts *charts, const struct keel_verdict *verdict)
{
    const struct keel_case *c = charts->c;
    json_int_t order = 0;
    KEEL_EACH_CLUE (clue, c) {
        const char *kind = kind_of(c, verdict, clue);
        int32_t index = kind ? open_lane(charts, clue->process, clue->word[W_HOST]) : KEEL_NONE;
        json_t *marks =
            index >= 0 ? json_object_get(json_array_get(charts->lanes, (size_t)index), "marks") : NULL;
        if (marks && (json_array_size(marks) < MOST_MARKS))
            json_array_append_new(marks, json_pack("{ss sI sI si ss sI ss}", "kind", kind, "time",
                                                   (json_int_t)clue->time, "order", ++order, "waited",
                                                   clue->number[F_TIMEOUT], "file",
                                                   c->logs->sources.at[clue->source].name, "line",
                                                   (json_int_t)clue->line, "text", clue->text));
    }
}

static void add_edge(struct charts *charts, json_t *edges, struct keel_wait_edge edge, bool stated)
{
    int32_t from = keel_map_get(&charts->lane_of, lane_key(edge.from, 0));
    int32_t to = keel_map_get(&charts->lane_of, lane_key(edge.to, 0));
    if (from >= 0 && to >= 0 && from != to && json_array_size(edges) < MOST_EDGES &&
        ++*keel_map_at(&charts->lane_of, keel_mix(keel_mix(3, (uint64_t)from), (uint64_t)to)) == 0)
        json_array_append_new(edges, json_pack("{si si sb}", "from", from, "to", to, "stated", stated));
}

void keel_add_charts(const struct keel_case *c, const struct keel_verdict *verdict, json_t *story)
{
    struct charts charts = {.c = c, .lanes = json_array()};
    json_t *edges = json_array();
    KEEL_EACH (process, verdict->culprits) {
        *keel_map_at(&charts.culprits, lane_key(*process, 0)) = true;
        open_lane(&charts, *process, 0);
    }
    KEEL_EACH (link, verdict->chain)
        open_lane(&charts, (*link)->process, (*link)->word[W_HOST]);
    KEEL_EACH (edge, verdict->waits) {
        open_lane(&charts, edge->from, 0);
        open_lane(&charts, edge->to, 0);
        add_edge(&charts, edges, *edge, true);
    }
    add_marks(&charts, verdict);
    /* Most timeouts name no peer: those ranks waited, in the end, for the culprit. */
    for (size_t i = 0; i < c->processes.count && verdict->culprits.count && !verdict->waits.count; i++)
        if (c->processes.at[i].gave_up && keel_map_get(&charts.culprits, lane_key((int32_t)i, 0)) != true)
            add_edge(&charts, edges, (struct keel_wait_edge){(int32_t)i, verdict->culprits.at[0]}, false);
    json_object_set_new(
        story, "charts",
        json_pack("{so so sI}", "lanes", charts.lanes, "edges", edges, "hidden", (json_int_t)charts.hidden));
    keel_map_free(&charts.lane_of);
    keel_map_free(&charts.culprits);
}
