/* The tests run from the firmest grounds to the weakest, and those that need no clock come first. */
#include "watch/blame.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

struct vote {
    uint64_t group, value;
    size_t index;
};

/* Edges by their start: those of node i lead to targets[first[i]] up to targets[first[i + 1]]. */
struct graph {
    int32_t *first, *targets, *incoming, *queue;
};

struct trial {
    const struct keel_wait_graph *scene;
    struct vote *votes;
    struct graph graph;
    bool *guilty;
    size_t waiting;
};

size_t keel_blame_scratch(const struct keel_wait_graph *scene)
{
    return scene->count * sizeof(struct vote) + (3 * scene->count + 1 + scene->edge_count) * sizeof(int32_t);
}

static void build_graph(const struct keel_wait_graph *scene, int32_t *memory, struct graph *graph)
{
    size_t n = scene->count;
    *graph = (struct graph){
        .incoming = memory, .first = memory + n, .queue = memory + 2 * n + 1, .targets = memory + 3 * n + 1};
    memset(memory, 0, (2 * n + 1) * sizeof *memory);
    for (size_t i = 0; i < scene->edge_count; i++)
        graph->first[scene->edges[i].from] += scene->edges[i].from != scene->edges[i].to;
    for (size_t i = 1; i <= n; i++)
        graph->first[i] += graph->first[i - 1];
    for (size_t i = 0; i < scene->edge_count; i++) {
        struct keel_wait_edge edge = scene->edges[i];
        if (edge.from == edge.to)
            continue;
        graph->targets[--graph->first[edge.from]] = edge.to;
        graph->incoming[edge.to]++;
    }
}

static bool acquit(struct trial *trial)
{
    memset(trial->guilty, 0, trial->scene->count * sizeof *trial->guilty);
    return false;
}

static size_t mark_doing(struct trial *trial, enum keel_doing doing, bool only_awaited)
{
    size_t marked = 0;
    for (size_t i = 0; i < trial->scene->count; i++) {
        trial->guilty[i] =
            trial->scene->activities[i].doing == doing && (!only_awaited || trial->graph.incoming[i] > 0);
        marked += trial->guilty[i];
    }
    return marked;
}

static bool find_absent(struct trial *trial)
{
    if (mark_doing(trial, KEEL_DOING_ELSEWHERE, true) || mark_doing(trial, KEEL_DOING_ELSEWHERE, false) ||
        mark_doing(trial, KEEL_DOING_SILENT, true) || mark_doing(trial, KEEL_DOING_UNSEEN, true))
        return true;
    size_t unseen = mark_doing(trial, KEEL_DOING_UNSEEN, false);
    size_t silent = mark_doing(trial, KEEL_DOING_SILENT, false);
    /* A silent majority was more likely ended, by its launcher, before its own time ran out. */
    if (silent > 0)
        return silent <= trial->waiting || acquit(trial);
    /* Several unseen ranks are a gap in the evidence, not a finding. */
    return unseen == 1 && mark_doing(trial, KEEL_DOING_UNSEEN, false);
}

static int compare_votes(const void *left, const void *right)
{
    const struct vote *a = left, *b = right;
    if (a->group != b->group)
        return a->group < b->group ? -1 : 1;
    return (a->value > b->value) - (a->value < b->value);
}

static size_t collect_votes(struct trial *trial, enum keel_blame about)
{
    size_t count = 0;
    for (size_t i = 0; i < trial->scene->count; i++) {
        const struct keel_activity *a = &trial->scene->activities[i];
        uint64_t value = about == KEEL_BLAME_BEHIND      ? a->sequence
                         : about == KEEL_BLAME_OPERATION ? a->operation
                                                         : a->arguments;
        /* Different collectives of one group have different arguments as a matter of course. */
        uint64_t group = about == KEEL_BLAME_ARGUMENTS ? a->group * 1000003 + a->sequence : a->group;
        if (a->doing == KEEL_DOING_WAITING && value)
            trial->votes[count++] = (struct vote){group, value, i};
    }
    qsort(trial->votes, count, sizeof *trial->votes, compare_votes);
    return count;
}

static size_t count_equal(const struct vote *votes, size_t count)
{
    size_t equal = 1;
    while (equal < count && votes[equal].value == votes[0].value)
        equal++;
    return equal;
}

static bool judge_lag(const struct vote *votes, size_t count, bool *guilty)
{
    size_t lowest = count_equal(votes, count);
    if (2 * lowest > count)
        return false;
    for (size_t i = 0; i < lowest; i++)
        guilty[votes[i].index] = true;
    return true;
}

static bool judge_dissent(const struct vote *votes, size_t count, bool *guilty)
{
    size_t most = 0, runner_up = 0;
    uint64_t usual = 0;
    for (size_t i = 0, equal; i < count; i += equal) {
        equal = count_equal(votes + i, count - i);
        runner_up = KEEL_GREATER(runner_up, KEEL_LESSER(equal, most));
        if (equal > most) {
            most = equal;
            usual = votes[i].value;
        }
    }
    for (size_t i = 0; i < count && most > runner_up; i++)
        guilty[votes[i].index] = votes[i].value != usual;
    return most < count;
}

static bool compare_within_groups(struct trial *trial, enum keel_blame about)
{
    size_t count = collect_votes(trial, about);
    bool found = false;
    for (size_t start = 0, end = 0; start < count; start = end) {
        while (end < count && trial->votes[end].group == trial->votes[start].group)
            end++;
        found |= (about == KEEL_BLAME_BEHIND ? judge_lag : judge_dissent)(trial->votes + start, end - start,
                                                                          trial->guilty);
    }
    return found;
}

static bool find_chain_end(struct trial *trial)
{
    const struct graph *graph = &trial->graph;
    size_t ends = 0;
    for (size_t i = 0; i < trial->scene->count; i++) {
        trial->guilty[i] = graph->incoming[i] > 0 && graph->first[i] == graph->first[i + 1];
        ends += trial->guilty[i];
    }
    return (ends > 0 && 2 * ends <= trial->scene->count) || acquit(trial);
}

static bool find_late(struct trial *trial)
{
    const struct keel_wait_graph *scene = trial->scene;
    int64_t earliest = INT64_MAX;
    size_t timed = 0, late = 0;
    for (size_t i = 0; i < scene->count; i++) {
        if (scene->activities[i].doing == KEEL_DOING_WAITING && scene->activities[i].since) {
            earliest = KEEL_LESSER(earliest, scene->activities[i].since);
            timed++;
        }
    }
    for (size_t i = 0; i < scene->count && scene->timeout > 0; i++) {
        const struct keel_activity *a = &scene->activities[i];
        trial->guilty[i] = a->doing == KEEL_DOING_WAITING && a->since && a->since - earliest > scene->timeout;
        late += trial->guilty[i];
    }
    return (late > 0 && 2 * late <= timed) || acquit(trial);
}

/* Peel off every rank that nobody waits for: what stays and still waits is on a cycle, or leads to one. */
static bool find_cycle(struct trial *trial)
{
    struct graph *graph = &trial->graph;
    size_t count = trial->scene->count, queued = 0;
    bool found = false;
    for (size_t i = 0; i < count; i++)
        if (graph->incoming[i] == 0)
            graph->queue[queued++] = (int32_t)i;
    for (size_t done = 0; done < queued; done++)
        for (int32_t e = graph->first[graph->queue[done]]; e < graph->first[graph->queue[done] + 1]; e++)
            if (--graph->incoming[graph->targets[e]] == 0)
                graph->queue[queued++] = graph->targets[e];
    for (size_t i = 0; i < count; i++) {
        trial->guilty[i] = graph->incoming[i] > 0 && graph->first[i] < graph->first[i + 1];
        found |= trial->guilty[i];
    }
    return found;
}

enum keel_blame keel_blame(const struct keel_wait_graph *scene, void *scratch, bool *guilty)
{
    struct trial trial = {.scene = scene, .votes = scratch, .guilty = guilty};
    build_graph(scene, (int32_t *)(trial.votes + scene->count), &trial.graph);
    trial.waiting = mark_doing(&trial, KEEL_DOING_WAITING, false);
    if (trial.waiting == 0)
        return KEEL_BLAME_NOBODY;
    if (find_absent(&trial))
        return KEEL_BLAME_ABSENT;
    for (enum keel_blame about = KEEL_BLAME_BEHIND; about <= KEEL_BLAME_ARGUMENTS; about++)
        if (compare_within_groups(&trial, about))
            return about;
    if (find_chain_end(&trial))
        return KEEL_BLAME_CHAIN_END;
    if (find_late(&trial))
        return KEEL_BLAME_LATE;
    return find_cycle(&trial) ? KEEL_BLAME_CYCLE : KEEL_BLAME_NOBODY;
}
