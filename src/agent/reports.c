/* What this node tells the job of its ranks. Nothing is said or done about it until it comes back as news. */
#include "agent/adoption.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "base/text.h"

/* Beyond this, sending every first start to every node would cost more than the start itself. */
#define LARGEST_WORLD_TO_TELL_ALL 4096
/* What a rank sent before it exited has arrived after this long. */
#define TIME_TO_ARRIVE KEEL_SECOND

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

static json_t *note_of_fault(const struct keel_agent *agent, enum keel_fault_kind kind, int rank,
                             const char *message)
{
    int world_rank = agent->board->first_rank + rank;
    return json_pack("{s:o}", "fault", keel_fault_of(agent, kind, &world_rank, rank >= 0, message));
}

static struct keel_item item_of(const struct keel_agent *agent, int rank, struct keel_event event)
{
    event.rank = agent->board->first_rank + rank;
    return (struct keel_item){.kind = KEEL_ITEM_EVENT, .start = agent->course.starts, .event = event};
}

void keel_report_event(struct keel_agent *agent, int rank, struct keel_event event, const char *text)
{
    if (agent->board)
        keel_report(agent, item_of(agent, rank, event), text, text ? strlen(text) : 0);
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

const char *keel_describe_status(char text[64], int status)
{
    if (!WIFSIGNALED(status))
        snprintf(text, 64, "exited with status %d", WEXITSTATUS(status));
    else if (WTERMSIG(status) == KEEL_UNKNOWN_SIGNAL)
        snprintf(text, 64, "has died");
    else if (sigabbrev_np(WTERMSIG(status)))
        snprintf(text, 64, "was killed by SIG%s", sigabbrev_np(WTERMSIG(status)));
    else
        snprintf(text, 64, "was killed by signal %d", WTERMSIG(status));
    return text;
}

static void report_dead(struct keel_agent *agent, int rank, int signal, json_t *note)
{
    const struct keel_page *page = &agent->board->pages[rank];
    struct keel_event event = {.type = KEEL_EV_DIED,
                               .step = page->phase == KEEL_PHASE_RECOVERY ? KEEL_NO_STEP : page->step,
                               .after_loop = page->phase >= KEEL_PHASE_LEAVING,
                               .from_outside = signal == SIGKILL || signal == SIGTERM};
    agent->ranks[rank].need = KEEL_RANK_DEAD;
    keel_hooks_check_health(agent);
    struct keel_item report = item_of(agent, rank, event);
    if (agent->adoption)
        keel_adoption_amend(agent, rank, signal, &report, note);
    keel_report_with(agent, report, note);
}

/* `who` and `how` go between the rank's name and where it was. */
static void report_failure(struct keel_agent *agent, int rank, int signal, const char *who, const char *how)
{
    char message[500], where[200];
    keel_page_describe(&agent->board->pages[rank], where, sizeof where);
    snprintf(message, sizeof message, "rank %d %son %s %s%s%s", agent->board->first_rank + rank, who,
             agent->host, how, *where ? " " : "", where);
    report_dead(agent, rank, signal,
                note_of_fault(agent, signal ? KEEL_FAULT_KILLED : KEEL_FAULT_EXITED, rank, message));
}

void keel_report_halt(struct keel_agent *agent, const json_t *fault)
{
    const json_t *culprits = json_object_get(fault, "ranks");
    const char *kind = json_string_value(json_object_get(fault, "kind"));
    bool is_link = kind && strcmp(kind, keel_fault_kind_name(KEEL_FAULT_LINK)) == 0;
    bool is_memory = kind && strcmp(kind, keel_fault_kind_name(KEEL_FAULT_MEMORY)) == 0;
    /* Any courier may be the one that is stuck. Another starts in the next epoch. */
    if (is_link) {
        keel_courier_stop(agent);
        agent->courier.died_in = agent->board->epoch;
    }
    for (size_t i = 0; i < (is_link ? 1 : json_array_size(culprits)); i++) {
        int rank = (int)json_integer_value(json_array_get(culprits, i)) - agent->board->first_rank;
        if (rank < 0 || rank >= agent->size)
            continue;
        if (is_link) {
            keel_report_event(agent, rank, (struct keel_event){.type = KEEL_EV_LINK_DOWN}, NULL);
        } else if (is_memory) {
            keel_report_event(agent, rank, (struct keel_event){.type = KEEL_EV_TROUBLE}, NULL);
        } else if (agent->ranks[rank].process) {
            keel_process_retire(agent, agent->ranks[rank].process);
            report_dead(agent, rank, 0, json_object());
        }
    }
}

void keel_report_dismissal(struct keel_agent *agent, int rank, json_t *fault)
{
    keel_process_retire(agent, agent->ranks[rank].process);
    if (agent->ending)
        keel_report_note(agent, json_pack("{s:o}", "fault", fault));
    else
        report_dead(agent, rank, 0, json_pack("{s:o}", "fault", fault));
}

/* Ranks that were asked to stop in good order cannot, as one is missing. Those on other nodes wait for it
 * too. */
static void end_all_waits(struct keel_agent *agent)
{
    keel_board_end(agent->board);
    if (!agent->peers || agent->told_disorder ||
        keel_agent_scene(agent).view->ending.status != KEEL_EXIT_FINISHED)
        return;
    agent->told_disorder = true;
    keel_report_with(agent, (struct keel_item){.kind = KEEL_ITEM_NOTE}, json_pack("{s:b}", "disorder", true));
}

void keel_report_death(struct keel_agent *agent, struct keel_process *process)
{
    int rank = process->rank;
    char who[32], how[64];
    keel_process_retire(agent, process);
    keel_signals_await_own(agent, process->status);
    if (process->status == 0) {
        agent->ranks[rank].exited_ns = keel_now();
        agent->board->pages[rank].exited = true;
        keel_board_ring_all(agent->board);
        keel_meeting_enter_if_all_came(agent, KEEL_PARTY_RANKS);
        keel_report_event(agent, rank, (struct keel_event){.type = KEEL_EV_EXITED}, NULL);
    } else if (agent->ending) {
        agent->exit_status = KEEL_GREATER(agent->exit_status, KEEL_EXIT_FAILED);
        end_all_waits(agent);
    } else {
        snprintf(who, sizeof who, "(pid %d) ", (int)process->pid);
        report_failure(agent, rank, WIFSIGNALED(process->status) ? WTERMSIG(process->status) : 0, who,
                       keel_describe_status(how, process->status));
    }
}

void keel_report_absent(struct keel_agent *agent, int rank, int waiting_world_rank)
{
    char how[96] = "left the others waiting: it exited with status 0";
    if (!agent->board->pages[rank].exited)
        return;
    if (agent->ending) {
        end_all_waits(agent);
        return;
    }
    if (waiting_world_rank >= 0)
        snprintf(how, sizeof how, "left rank %d waiting: it exited with status 0", waiting_world_rank);
    agent->board->pages[rank].exited = false;
    report_failure(agent, rank, 0, "", how);
}

void keel_ask_after(struct keel_agent *agent, int world_rank, int waiting_world_rank)
{
    const struct keel_board *board = agent->board;
    keel_peers_send_to_place(
        agent->peers, keel_node_of(keel_board_first_ranks(board), board->nodes, world_rank),
        (struct keel_packet){.type = KEEL_PACKET_AWAITED,
                             .number = (uint64_t)board->epoch << 32 | (uint32_t)world_rank,
                             .more = (uint64_t)waiting_world_rank});
}

void keel_on_asked_after(struct keel_agent *agent, const struct keel_packet *packet)
{
    int world_rank = (int)(packet->number & INT32_MAX);
    if (!agent->board || packet->number >> 32 != agent->board->epoch ||
        !keel_board_page(agent->board, world_rank))
        return;
    int rank = world_rank - agent->board->first_rank;
    if (keel_now() - agent->ranks[rank].exited_ns >= TIME_TO_ARRIVE)
        keel_report_absent(agent, rank, (int)packet->more);
}

void keel_report_wedged(struct keel_agent *agent, int rank)
{
    char message[400], where[200], patience[32];
    keel_format_duration(patience,
                         keel_policy_patience_ns(keel_agent_policy(agent), keel_agent_course(agent)));
    keel_page_describe(&agent->board->pages[rank], where, sizeof where);
    snprintf(message, sizeof message, "rank %d on %s has not come to the recovery within %s: it is %s",
             agent->board->first_rank + rank, agent->host, patience, *where ? where : "starting");
    keel_report_note(agent, note_of_fault(agent, KEEL_FAULT_STUCK, rank, message));
}

void keel_report_trouble(struct keel_agent *agent, int rank, enum keel_fault_kind kind, const char *text)
{
    char message[900], where[200];
    keel_page_describe(&agent->board->pages[rank], where, sizeof where);
    if (kind == KEEL_FAULT_STUCK) {
        snprintf(message, sizeof message, "rank %d on %s is stuck %s: %.500s",
                 agent->board->first_rank + rank, agent->host, where, text);
        keel_report_dismissal(
            agent, rank, keel_fault_of(agent, kind, &(int){agent->board->first_rank + rank}, 1, message));
        return;
    }
    kind = kind == KEEL_FAULT_LINK ? kind : KEEL_FAULT_MEMORY;
    snprintf(message, sizeof message, "rank %d on %s has a %s error %s%s%.500s",
             agent->board->first_rank + rank, agent->host, keel_fault_kind_name(kind), where,
             *text ? ": " : "", text);
    keel_report_with(agent, item_of(agent, rank, (struct keel_event){.type = KEEL_EV_TROUBLE}),
                     note_of_fault(agent, kind, rank, message));
}

void keel_report_courier(struct keel_agent *agent, int status)
{
    char message[300], how[64];
    snprintf(message, sizeof message, "the courier on %s, which copies snapshots between nodes, %s",
             agent->host, keel_describe_status(how, status));
    keel_report_with(agent, item_of(agent, 0, (struct keel_event){.type = KEEL_EV_LINK_DOWN}),
                     note_of_fault(agent, KEEL_FAULT_LINK, -1, message));
}

/* Ranks that disagree are let live to see their own error, which says where in the program it is. */
void keel_report_fatal(struct keel_agent *agent, enum keel_fault_kind kind, const int *world_ranks, int count,
                       const char *text)
{
    char verdict[sizeof agent->verdict] = "";
    if (agent->ending)
        return;
    if (kind == KEEL_FAULT_MISMATCH)
        snprintf(verdict, sizeof verdict, "the job ends, as a retry would fail alike: %s", text);
    struct keel_item end = {
        .kind = KEEL_ITEM_END,
        .end = {.status = KEEL_EXIT_FAILED, .signal = kind == KEEL_FAULT_MISMATCH ? 0 : SIGKILL}};
    keel_report_with(agent, end,
                     json_pack("{s:o, s:o}", "fault", keel_fault_of(agent, kind, world_ranks, count, text),
                               "verdict", keel_json_text(verdict)));
}
