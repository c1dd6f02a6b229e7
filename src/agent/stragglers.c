#include "agent/internal.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "control/bytes.h"

#define USUAL_PERIOD KEEL_SECOND
#define SHORTEST_PERIOD (250 * KEEL_MS)
/* A survey costs the controller two messages for every node. */
#define PERIOD_PER_NODE (5 * KEEL_MS)
#define MOST_RANKS_TO_SPELL 8

static struct keel_rank *own_rank(struct keel_agent *agent, const json_t *world_rank)
{
    int rank = (int)json_integer_value(world_rank);
    return agent->board && keel_board_page(agent->board, rank)
               ? &agent->ranks[rank - agent->board->first_rank]
               : NULL;
}

static uint8_t suspicion_named(const char *name)
{
    static const enum keel_fault_kind kinds[] = {KEEL_FAULT_STUCK, KEEL_FAULT_ABSENT, KEEL_FAULT_LINK};
    for (size_t i = 0; name && i < KEEL_COUNT_OF(kinds); i++)
        if (strcmp(name, keel_fault_kind_name(kinds[i])) == 0)
            return (uint8_t)kinds[i];
    return 0;
}

void keel_stragglers_on_note(struct keel_agent *agent, const json_t *note)
{
    const json_t *suspect = json_object_get(note, "suspect"), *cost = json_object_get(suspect, "cost");
    const json_t *ranks = suspect ? json_object_get(suspect, "ranks") : json_object_get(note, "caught_up");
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        struct keel_rank *rank = own_rank(agent, json_array_get(ranks, i));
        if (rank && suspect && !cost) {
            rank->repute.suspected = suspicion_named(json_string_value(json_object_get(suspect, "kind")));
            rank->repute.changes = rank->sight.changes;
        } else if (rank && rank->process) {
            rank->repute.slow_percent = (uint8_t)lround(100 * json_number_value(cost));
            rank->repute.process = rank->process->id;
        }
    }
}

static void spell_ranks(const struct keel_agent *agent, const struct keel_standing *ranks, const int *chosen,
                        int count, char *text, size_t size)
{
    for (int i = 0; i < KEEL_LESSER(count, MOST_RANKS_TO_SPELL); i++)
        keel_append(text, size, "%srank %d on %s", i ? ", " : "", chosen[i],
                    keel_scene_seat(keel_agent_scene(agent), ranks[chosen[i]].node)->host);
    if (count > MOST_RANKS_TO_SPELL)
        keel_append(text, size, " and %d more", count - MOST_RANKS_TO_SPELL);
}

static void tell_slow(struct keel_agent *agent, const struct keel_standing *ranks, const int *slow, int count)
{
    char message[1000] = "", lost[32];
    int64_t step_ns = ranks[slow[0]].step_ns;
    double cost = 0;
    for (int i = 0; i < count; i++)
        cost = KEEL_GREATER(cost, agent->stragglers.paces[slow[i]].cost);
    spell_ranks(agent, ranks, slow, count, message, sizeof message);
    keel_append(message, sizeof message,
                " %s persistently last to arrive: the others wait %.0f%% of the time for %s",
                count == 1 ? "is" : "are", 100 * cost, count == 1 ? "it" : "them");
    if (step_ns)
        keel_append(message, sizeof message, ", %s a step",
                    keel_format_duration(lost, (int64_t)(cost * (double)step_ns)));
    json_t *event = keel_fault_of(agent, KEEL_FAULT_SLOW, slow, count, message);
    json_object_set_new(event, "cost", json_real(round(100 * cost) / 100));
    keel_report_note(agent, json_pack("{s:o}", "suspect", event));
}

static void tell_caught_up(struct keel_agent *agent, const struct keel_standing *ranks, const int *fit,
                           int count)
{
    char message[1000] = "";
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(list, json_integer(fit[i]));
    spell_ranks(agent, ranks, fit, count, message, sizeof message);
    keel_agent_say(agent, KEEL_INFO, "%s %s no longer slow", message, count == 1 ? "is" : "are");
    keel_report_note(agent, json_pack("{s:o}", "caught_up", list));
}

static int with_news(const struct keel_pace *paces, int world, enum keel_pace_news news, int *chosen)
{
    int count = 0;
    for (int rank = 0; rank < world; rank++)
        if (paces[rank].news == news)
            chosen[count++] = rank;
    return count;
}

static bool is_judge(const struct keel_agent *agent)
{
    return agent->cluster && keel_agent_scene(agent).view && keel_cluster_leads(agent->cluster) &&
           !agent->ending && !agent->rejoining && keel_agent_course(agent)->joined;
}

static void look_again(struct keel_agent *agent, bool soon)
{
    keel_timer_set(agent->stragglers.timer,
                   (soon ? SHORTEST_PERIOD : USUAL_PERIOD) + agent->config->nnodes * PERIOD_PER_NODE);
}

static void judge(struct keel_agent *agent, const struct keel_standing *ranks, int world, void *context)
{
    (void)context;
    struct keel_stragglers *stragglers = &agent->stragglers;
    if (!world || !is_judge(agent)) {
        look_again(agent, false);
        return;
    }
    if (!stragglers->paces || stragglers->world != world) {
        free(stragglers->paces);
        stragglers->paces = keel_allocate((size_t)world, sizeof *stragglers->paces);
        stragglers->world = world;
    }
    look_again(agent, keel_judge_pace(ranks, world, stragglers->paces));
    int count, *chosen = keel_allocate((size_t)world, sizeof *chosen);
    if ((count = with_news(stragglers->paces, world, KEEL_PACE_STRAGGLES, chosen)))
        tell_slow(agent, ranks, chosen, count);
    if ((count = with_news(stragglers->paces, world, KEEL_PACE_CAUGHT_UP, chosen)))
        tell_caught_up(agent, ranks, chosen, count);
    free(chosen);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    if (is_judge(agent)) {
        keel_survey(agent, judge, NULL);
        return;
    }
    free(agent->stragglers.paces);
    agent->stragglers.paces = NULL;
    look_again(agent, false);
}

void keel_stragglers_start(struct keel_agent *agent)
{
    if (!agent->config->stuck_detection)
        return;
    agent->stragglers.timer = evtimer_new(agent->base, on_timer, agent);
    look_again(agent, true);
}

void keel_stragglers_stop(struct keel_agent *agent)
{
    if (agent->stragglers.timer)
        event_free(agent->stragglers.timer);
    free(agent->stragglers.paces);
    agent->stragglers = (struct keel_stragglers){0};
}
