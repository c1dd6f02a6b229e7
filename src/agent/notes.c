/* What this node tells the job. Nothing is said or done about it until it comes back as news. */
#include "agent/internal.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

/* Beyond this, sending every first start to every node would cost more than the start itself. */
#define LARGEST_WORLD_TO_TELL_ALL 4096

void keel_report(struct keel_agent *agent, struct keel_item report, const void *text, size_t size)
{
    agent->inputs->on_report(agent, report, text, size);
}

static void add_once(json_t *list, json_t *value)
{
    for (size_t i = json_array_size(list); i-- > 0;) {
        if (json_equal(json_array_get(list, i), value)) {
            json_decref(value);
            return;
        }
    }
    json_array_append_new(list, value);
}

json_t *keel_fault_of(const struct keel_agent *agent, enum keel_fault_kind kind, const int *world_ranks,
                      int count, const char *message)
{
    struct keel_scene scene = keel_agent_scene(agent);
    json_t *ranks = json_array(), *hosts = json_array();
    for (int i = 0; i < count; i++) {
        int place = keel_node_of(keel_roster_first_ranks(scene.roster), scene.roster->places, world_ranks[i]);
        const struct keel_seat *holder = keel_scene_holder(scene, place);
        json_array_append_new(ranks, json_integer(world_ranks[i]));
        if (holder)
            add_once(hosts, keel_json_text(holder->host));
    }
    if (count == 0)
        json_array_append_new(hosts, keel_json_text(agent->host));
    return json_pack("{s:s, s:o, s:o, s:o}", "kind", keel_fault_kind_name(kind), "ranks", ranks, "hosts",
                     hosts, "message", keel_json_text(message));
}

/* Takes over the note. It may have a `fault`, `suspect` or `started` event, a line to `say`, a `verdict`,
 * `disorder`, and the epoch in which to `halt` the fault's culprits. */
void keel_report_with(struct keel_agent *agent, struct keel_item report, json_t *note)
{
    char *text = json_dumps(note, JSON_COMPACT);
    json_decref(note);
    keel_report(agent, report, text, text ? strlen(text) : 0);
    free(text);
}

void keel_report_note(struct keel_agent *agent, json_t *note)
{
    keel_report_with(agent, (struct keel_item){.kind = KEEL_ITEM_NOTE}, note);
}

json_t *keel_note_of_fault(const struct keel_agent *agent, enum keel_fault_kind kind, int rank,
                           const char *message)
{
    int world_rank = agent->board->first_rank + rank;
    return json_pack("{s:o}", "fault", keel_fault_of(agent, kind, &world_rank, rank >= 0, message));
}

struct keel_item keel_item_of(const struct keel_agent *agent, int rank, struct keel_event event)
{
    event.rank = agent->board->first_rank + rank;
    return (struct keel_item){.kind = KEEL_ITEM_EVENT, .start = agent->course.starts, .event = event};
}

void keel_report_event(struct keel_agent *agent, int rank, struct keel_event event, const char *text)
{
    if (agent->board)
        keel_report(agent, keel_item_of(agent, rank, event), text, text ? strlen(text) : 0);
}

void keel_report_start(struct keel_agent *agent, const struct keel_process *process)
{
    const struct keel_board *board = agent->board;
    int world_rank = board->first_rank + process->rank;
    json_t *fields = json_pack("{s:i, s:i, s:o, s:i}", "rank", world_rank, "pid", (int)process->pid, "host",
                               keel_json_text(agent->host), "node", (int)agent->config->node_rank);
    keel_log(KEEL_INFO, "rank %d is process %d", world_rank, (int)process->pid);
    keel_events_write(agent->events, "started", json_incref(fields));
    if (agent->peers && (board->world <= LARGEST_WORLD_TO_TELL_ALL || agent->course.together))
        keel_report_note(agent, json_pack("{s:O}", "started", fields));
    json_decref(fields);
}

void keel_report_wedged(struct keel_agent *agent, int rank)
{
    char message[400], where[200], patience[32];
    keel_format_duration(patience,
                         keel_policy_patience_ns(keel_agent_policy(agent), keel_agent_course(agent)));
    keel_page_describe(&agent->board->pages[rank], where, sizeof where);
    snprintf(message, sizeof message, "rank %d on %s has not come to the recovery within %s: it is %s",
             agent->board->first_rank + rank, agent->host, patience, *where ? where : "starting");
    keel_report_note(agent, keel_note_of_fault(agent, KEEL_FAULT_STUCK, rank, message));
}

void keel_report_courier(struct keel_agent *agent, int status)
{
    char message[300], how[64];
    snprintf(message, sizeof message, "the courier on %s, which copies snapshots between nodes, %s",
             agent->host, keel_describe_status(how, status));
    keel_report_with(agent, keel_item_of(agent, 0, (struct keel_event){.type = KEEL_EV_LINK_DOWN}),
                     keel_note_of_fault(agent, KEEL_FAULT_LINK, -1, message));
}

/* Ranks that disagree are let live to see their own error, which says where in the program it is. */
void keel_report_fatal(struct keel_agent *agent, enum keel_fault_kind kind, const int *world_ranks, int count,
                       const char *text)
{
    char verdict[sizeof agent->verdict] = "";
    if (agent->ending)
        return;
    if (kind == KEEL_FAULT_MISMATCH)
        snprintf(verdict, sizeof verdict, "the job ends, as a retry would fail alike: %s",
                 strstr(text, " is refused, as ") ? "the checkpoint does not fit" : text);
    struct keel_item end = {
        .kind = KEEL_ITEM_END,
        .end = {.status = KEEL_EXIT_FAILED, .signal = kind == KEEL_FAULT_MISMATCH ? 0 : SIGKILL}};
    keel_report_with(agent, end,
                     json_pack("{s:o, s:o}", "fault", keel_fault_of(agent, kind, world_ranks, count, text),
                               "verdict", keel_json_text(verdict)));
}
