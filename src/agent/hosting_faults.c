/* Faults that a server finds: ranks that abort, leave too early, or do not come to a fence.
 *
 * The finding goes round as a note, and the first of a start holds. The culprits then count as dead, after a
 * moment in which one that aborts can exit, and those that waited can say that their fence has failed. */
#include "agent/hosting_internal.h"

#include <stdio.h>

#include "base/json.h"
#include "control/bytes.h"

#define TIME_FOR_LAST_WORDS KEEL_SECOND

void keel_hosting_tell(struct keel_agent *agent, struct keel_pmi_message message)
{
    if (agent->hosting && agent->hosting->door.channel)
        keel_pmi_send(agent->hosting->door.channel, message);
}

static json_t *culprits_in(const json_t *note)
{
    return json_object_get(json_object_get(note, "fault"), "ranks");
}

/* NULL unless this start of the job has culprits. */
static const json_t *blame_of(const struct keel_agent *agent)
{
    const json_t *note = agent->hosting && keel_agent_scene(agent).view ? agent->hosting->blame : NULL;
    return note && keel_number_at(note, "start") == keel_agent_course(agent)->starts ? note : NULL;
}

/* Whatever else goes wrong then is a consequence. */
static bool is_troubled(const struct keel_agent *agent)
{
    const struct keel_door *door = &agent->hosting->door;
    return agent->ending || blame_of(agent) || (door->in_use && door->troubled_in == agent->course.epoch);
}

static void tell_blame(struct keel_agent *agent)
{
    keel_hosting_tell(agent, (struct keel_pmi_message){.kind = KEEL_PMI_BLAMED,
                                                       .number = keel_number_at(blame_of(agent), "finding") ==
                                                                 KEEL_PMI_OVERDUE});
}

void keel_hosting_fail(struct keel_agent *agent, const char *why)
{
    char text[700];
    snprintf(text, sizeof text, "the MPI ranks on %s cannot be served: %s", agent->host, why);
    if (!is_troubled(agent))
        keel_report_fatal(agent, KEEL_FAULT_LINK, NULL, 0, text);
}

/* Its death is about to be reported, unless that of another explains it. */
static bool is_held_back(const struct keel_agent *agent, int world_rank)
{
    const struct keel_process *process = keel_board_page(agent->board, world_rank)
                                             ? agent->ranks[world_rank - agent->board->first_rank].process
                                             : NULL;
    return process && process->bystander;
}

static json_t *note_of(const struct keel_agent *agent, enum keel_pmi_finding kind, const json_t *finding,
                       const int *ranks, int count)
{
    json_t *event = keel_fault_of(agent, kind >= KEEL_PMI_GONE ? KEEL_FAULT_EXITED : KEEL_FAULT_ABSENT, ranks,
                                  count, json_string_value(json_object_get(finding, "message")));
    if (json_object_get(finding, "abort_code"))
        json_object_set(event, "abort_code", json_object_get(finding, "abort_code"));
    if (kind == KEEL_PMI_LATE)
        return json_pack("{s:o}", "suspect", event);
    return json_pack("{s:o, s:i, s:I}", "fault", event, "finding", kind, "start",
                     (json_int_t)agent->hosting->door.start);
}

void keel_hosting_on_finding(struct keel_agent *agent, const struct keel_pmi_message *message)
{
    json_t *finding = json_loads(message->data, 0, NULL), *list = json_object_get(finding, "ranks");
    int count = (int)json_array_size(list), *ranks = keel_allocate((size_t)count + 1, sizeof *ranks);
    for (int i = 0; i < count; i++)
        ranks[i] = (int)json_integer_value(json_array_get(list, (size_t)i));
    if (count > 0 && !is_troubled(agent) && !is_held_back(agent, ranks[0]))
        keel_report_note(agent,
                         note_of(agent, (enum keel_pmi_finding)message->number, finding, ranks, count));
    free(ranks);
    json_decref(finding);
}

/* The local rank of the first culprit on this node, or -1. */
static int first_culprit(const struct keel_agent *agent)
{
    const json_t *culprits = culprits_in(blame_of(agent));
    for (size_t i = 0; agent->board && !agent->ending && i < json_array_size(culprits); i++) {
        int world_rank = (int)json_integer_value(json_array_get(culprits, i));
        if (keel_board_page(agent->board, world_rank))
            return world_rank - agent->board->first_rank;
    }
    return -1;
}

/* One death is enough: it ends the job, or starts all ranks again. */
static void condemn(struct keel_agent *agent)
{
    int rank = first_culprit(agent);
    if (rank < 0 || agent->hosting->door.condemned)
        return;
    agent->hosting->door.condemned = true;
    if (agent->ranks[rank].process)
        keel_process_retire(agent, agent->ranks[rank].process);
    agent->board->pages[rank].exited = false;
    agent->ranks[rank].need = KEEL_RANK_DEAD;
    keel_report_event(
        agent, rank, (struct keel_event){.type = KEEL_EV_DIED, .step = agent->board->pages[rank].step}, NULL);
}

void keel_hosting_on_grace(evutil_socket_t fd, short what, void *agent)
{
    (void)fd, (void)what;
    condemn(agent);
}

void keel_hosting_catch_up(struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->board->pages[rank].exited)
            keel_hosting_tell(agent, (struct keel_pmi_message){.kind = KEEL_PMI_EXITED, .number = rank});
    if (blame_of(agent))
        tell_blame(agent);
}

bool keel_hosting_on_note(struct keel_agent *agent, const json_t *note)
{
    struct keel_hosting *hosting = agent->hosting;
    if (!hosting)
        return true;
    if (!json_object_get(note, "finding")) {
        hosting->door.troubled_in = agent->course.epoch;
        return true;
    }
    if (is_troubled(agent) || keel_number_at(note, "start") != keel_agent_course(agent)->starts)
        return false;
    json_decref(hosting->blame);
    hosting->blame = json_deep_copy(note);
    tell_blame(agent);
    keel_timer_set(hosting->grace,
                   keel_number_at(note, "finding") == KEEL_PMI_GONE ? 0 : TIME_FOR_LAST_WORDS);
    return true;
}

bool keel_hosting_has_culprit(const struct keel_agent *agent)
{
    return blame_of(agent);
}

bool keel_hosting_on_death(struct keel_agent *agent, struct keel_process *process)
{
    if (process->rank == first_culprit(agent))
        condemn(agent);
    if (!process->retired && process->status == 0)
        keel_hosting_tell(agent, (struct keel_pmi_message){.kind = KEEL_PMI_EXITED, .number = process->rank});
    return process->retired;
}

json_t *keel_hosting_add_abort(const struct keel_agent *agent, json_t *fields)
{
    const json_t *note = blame_of(agent);
    json_t *code = json_object_get(json_object_get(note, "fault"), "abort_code");
    if (code) {
        json_object_set(fields, "abort_code", code);
        json_object_set(fields, "abort_rank", json_array_get(culprits_in(note), 0));
    }
    return fields;
}
