#include "agent/internal.h"

#include <stdio.h>
#include <xxhash.h>

#include "agent/hosting.h"
#include "agent/stacks.h"
#include "base/error.h"
#include "base/text.h"
#include "control/bytes.h"

#define USUAL_PATIENCE (10 * KEEL_SECOND)
#define STEPS_OF_PATIENCE 5
/* A --stuck-after that suits the steps may be far too short for imports and loading. */
#define LEAST_TIME_TO_START (120 * KEEL_SECOND)
#define LONGEST_MESSAGE 900
#define SHORTEST_PERIOD (10 * KEEL_MS)
#define LONGEST_PERIOD (100 * KEEL_MS)

static struct keel_patience patience_of(const struct keel_config *config, int64_t fault_ns, int64_t step_ns)
{
    int64_t usual_ns = KEEL_LESSER(KEEL_GREATER(USUAL_PATIENCE, STEPS_OF_PATIENCE * step_ns), fault_ns / 2);
    return (struct keel_patience){config->suspect_after_ns == KEEL_AUTO ? usual_ns : config->suspect_after_ns,
                                  fault_ns};
}

static struct keel_limits limits_of(const struct keel_agent *agent, int64_t step_ns)
{
    const struct keel_config *config = agent->config;
    const struct keel_course *course = keel_agent_course(agent);
    int64_t stuck_ns = keel_policy_patience_ns(keel_agent_policy(agent), course);
    int64_t connect_ns = config->connect_timeout_ns == KEEL_AUTO ? KEEL_GREATER(stuck_ns, LEAST_TIME_TO_START)
                                                                 : config->connect_timeout_ns;
    return (struct keel_limits){patience_of(config, stuck_ns, step_ns), patience_of(config, connect_ns, 0),
                                course->protects, !config->stuck_detection};
}

static int64_t soonest(struct keel_limits limits)
{
    return KEEL_LESSER(KEEL_LESSER(limits.running.suspect_ns, limits.running.fault_ns),
                       KEEL_LESSER(limits.starting.suspect_ns, limits.starting.fault_ns));
}

static enum keel_fault_kind fault_kind_of(enum keel_stall_kind kind)
{
    if (kind == KEEL_STALL_STOPPED || kind == KEEL_STALL_ABSENT)
        return kind == KEEL_STALL_STOPPED ? KEEL_FAULT_STOPPED : KEEL_FAULT_ABSENT;
    if (kind == KEEL_STALL_NO_SETTER || kind == KEEL_STALL_ANY_SETTER)
        return KEEL_FAULT_STUCK;
    return kind == KEEL_STALL_STUCK || kind == KEEL_STALL_CYCLE ? KEEL_FAULT_STUCK : KEEL_FAULT_LINK;
}

/* Takes over both. The note holds the event under "suspect" or "fault". */
static void tell_with(struct keel_agent *agent, json_t *stacks, void *context)
{
    json_t *note = context, *fault = json_object_get(note, "fault");
    struct keel_scene scene = keel_agent_scene(agent);
    agent->vigil.judging = false;
    if (json_object_size(stacks) > 0)
        json_object_set(fault ? fault : json_object_get(note, "suspect"), "stacks", stacks);
    json_decref(stacks);
    if (scene.view && !agent->ending &&
        json_integer_value(json_object_get(note, "halt")) == scene.view->course.epoch)
        keel_report_note(agent, note);
    else
        json_decref(note);
}

/* A node that no other reaches is the culprit alone. */
static void blame_node_of(struct keel_agent *agent, int rank, json_t *event)
{
    const struct keel_roster *roster = keel_agent_scene(agent).roster;
    const int32_t *first = keel_roster_first_ranks(roster);
    first += keel_node_of(first, roster->places, rank);
    int count = first[1] - first[0], *ranks = keel_allocate((size_t)count, sizeof *ranks);
    for (int i = 0; i < count; i++)
        ranks[i] = first[0] + i;
    json_object_update_new(event, keel_fault_of(agent, KEEL_FAULT_LINK, ranks, count, ""));
    free(ranks);
}

static void tell_with_findings(struct keel_agent *agent, const struct keel_findings *findings, void *context)
{
    json_t *note = context, *fault = json_object_get(note, "fault");
    json_t *event = fault ? fault : json_object_get(note, "suspect");
    struct keel_flaw flaw = keel_find_flaw(findings);
    char message[LONGEST_MESSAGE];
    if (keel_agent_scene(agent).view && !agent->ending) {
        snprintf(message, sizeof message, "%s", json_string_value(json_object_get(event, "message")));
        keel_flaw_describe(agent, flaw, message, sizeof message);
        if (flaw.kind == KEEL_FLAW_CUT_OFF)
            blame_node_of(agent, flaw.to, event);
        json_object_set_new(event, "message", keel_json_text(message));
    }
    tell_with(agent, NULL, note);
}

static void tell(struct keel_agent *agent, const struct keel_stall *stall, const struct keel_standing *ranks,
                 const int *culprits, int count)
{
    char message[LONGEST_MESSAGE];
    keel_stall_describe(agent, stall, ranks, culprits, count, message, sizeof message);
    json_t *note = json_pack("{s:o, s:I}", stall->is_fault ? "fault" : "suspect",
                             keel_fault_of(agent, fault_kind_of(stall->kind), culprits, count, message),
                             "halt", (json_int_t)keel_agent_course(agent)->epoch);
    /* A stop is news at once, and a stack says nothing of a link. */
    bool with_stacks = fault_kind_of(stall->kind) != KEEL_FAULT_LINK &&
                       (stall->kind != KEEL_STALL_STOPPED || stall->is_fault);
    agent->vigil.judging = true;
    if (stall->is_fault)
        agent->vigil.fault_in = keel_agent_course(agent)->epoch;
    if (with_stacks)
        keel_stacks_gather(agent, culprits, count, tell_with, note);
    else if (stall->far_end >= 0 && agent->config->connect_probe_ns > 0)
        keel_probe(agent, (int[]){stall->witness, stall->far_end}, tell_with_findings, note);
    else
        tell_with(agent, NULL, note);
}

/* Without a cause to act on, all that is left is to end the job. */
static void fail_set_up(struct keel_agent *agent, const struct keel_stall *stall)
{
    char message[300], lasted[32];
    snprintf(message, sizeof message, "the ranks have not reached each other within %s, and %s",
             keel_format_duration(lasted, stall->for_ns),
             agent->config->connect_probe_ns ? "no cause was found" : "--connect-probe 0 seeks no cause");
    keel_report_fatal(agent, KEEL_FAULT_LINK, NULL, 0, message);
}

/* Returns whether the stall is to be told. */
static bool weigh(struct keel_agent *agent, struct keel_stall *stall, struct keel_limits limits,
                  const struct keel_standing *culprit)
{
    const struct keel_course *course = keel_agent_course(agent);
    int64_t probe_ns = agent->config->connect_probe_ns;
    if (stall->kind == KEEL_STALL_ANY_SETTER)
        return true;
    if (stall->setting_up && (!culprit || probe_ns == 0)) {
        if (stall->for_ns - probe_ns >= limits.starting.fault_ns)
            fail_set_up(agent, stall);
        stall->is_fault = false;
        return probe_ns > 0;
    }
    /* A survivor that does not come to a recovery is the recovery's own business. */
    if (culprit && culprit->phase > KEEL_PHASE_PROLOGUE && course->together &&
        course->resumed_epoch != course->epoch)
        stall->is_fault = false;
    return true;
}

static bool is_news(struct keel_agent *agent, const struct keel_stall *stall,
                    const struct keel_standing *ranks, const int *culprits, int count)
{
    uint64_t digest = (uint64_t)stall->kind << 1 | stall->is_fault;
    if (stall->kind == KEEL_STALL_ANY_SETTER)
        digest ^= ranks[stall->witness].changes << 8;
    for (int i = 0; i < count; i++) {
        uint64_t identity[] = {(uint64_t)culprits[i], (uint64_t)ranks[culprits[i]].pid,
                               ranks[culprits[i]].changes};
        digest = XXH3_64bits_withSeed(identity, sizeof identity, digest);
    }
    bool differs = digest != agent->vigil.last_told;
    agent->vigil.last_told = digest;
    return differs;
}

/* What was seen in another epoch, while a place is vacant or after a rank's end has another cause. */
static bool is_current(const struct keel_agent *agent, const struct keel_standing *ranks, int world)
{
    struct keel_scene scene = keel_agent_scene(agent);
    if (!world || agent->ending || !keel_cluster_leads(agent->cluster) || scene.view->vacancies)
        return false;
    for (int rank = 0; rank < world; rank++)
        if ((ranks[rank].presence && ranks[rank].epoch != scene.view->course.epoch) || ranks[rank].fate)
            return false;
    return true;
}

static int list_guilty(const struct keel_part *parts, int world, int *culprits)
{
    int count = 0;
    for (int rank = 0; rank < world; rank++)
        if (parts[rank].guilty)
            culprits[count++] = rank;
    return count;
}

bool keel_vigil_blame(struct keel_agent *agent, const struct keel_standing *ranks, int world,
                      int64_t least_ns)
{
    struct keel_patience patience = {least_ns, least_ns};
    struct keel_part *parts = keel_allocate((size_t)world, sizeof *parts);
    int *culprits = keel_allocate((size_t)world, sizeof *culprits);
    struct keel_stall stall =
        keel_find_stall(ranks, world, (struct keel_limits){.running = patience, .starting = patience}, parts);
    int count = list_guilty(parts, world, culprits);
    bool found = stall.is_fault && count > 0;
    if (found && agent->vigil.fault_in != keel_agent_course(agent)->epoch)
        tell(agent, &stall, ranks, culprits, count);
    free(culprits);
    free(parts);
    return found;
}

static void judge(struct keel_agent *agent, const struct keel_standing *ranks, int world, void *context)
{
    (void)context;
    int64_t step_ns = 0;
    agent->vigil.judging = false;
    if (!is_current(agent, ranks, world))
        return;
    for (int rank = 0; rank < world; rank++)
        step_ns = KEEL_GREATER(step_ns, ranks[rank].step_ns);
    struct keel_limits limits = limits_of(agent, step_ns);
    struct keel_part *parts = keel_allocate((size_t)world, sizeof *parts);
    int *culprits = keel_allocate((size_t)world, sizeof *culprits);
    struct keel_stall stall = keel_find_stall(ranks, world, limits, parts);
    int count = list_guilty(parts, world, culprits);
    if (stall.kind && weigh(agent, &stall, limits, count ? &ranks[culprits[0]] : NULL) &&
        (stall.is_fault || agent->config->suspect_after_ns != KEEL_NEVER) &&
        is_news(agent, &stall, ranks, culprits, count))
        tell(agent, &stall, ranks, culprits, count);
    free(culprits);
    free(parts);
}

void keel_vigil_on_alarm(struct keel_agent *agent)
{
    if (agent->vigil.judging || !keel_agent_scene(agent).view || !keel_cluster_leads(agent->cluster))
        return;
    agent->vigil.judging = true;
    keel_survey(agent, judge, NULL);
}

static void raise_alarm(struct keel_agent *agent)
{
    struct keel_scene scene = keel_agent_scene(agent);
    const struct keel_seat *controller = keel_scene_seat(scene, scene.view->controller);
    if (controller->member == agent->member)
        keel_vigil_on_alarm(agent);
    else
        keel_peers_send_to(agent->peers, controller, (struct keel_packet){.type = KEEL_PACKET_ALARM});
}

/* How long the worst of this node's troubles has lasted, or 0. */
static int64_t trouble_ns(const struct keel_agent *agent)
{
    int64_t longest = 0;
    for (int rank = 0; rank < agent->size; rank++) {
        const struct keel_sight *sight = &agent->ranks[rank].sight;
        if ((sight->stopped && sight->still_ns >= KEEL_TIME_TO_SUSPEND) ||
            (sight->waiting && sight->still_ns >= soonest(limits_of(agent, sight->step_ns))))
            longest = KEEL_GREATER(longest, sight->still_ns);
    }
    return longest;
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    struct keel_vigil *vigil = &agent->vigil;
    int64_t now = keel_now(), period_ns = LONGEST_PERIOD;
    bool at_processes = now >= vigil->processes_at_ns;
    if (at_processes) {
        vigil->processes_at_ns = now + KEEL_SECOND;
        if (agent->spare.asked)
            keel_wake_if_stopped(agent, "the warm spare", agent->spare.pid, &agent->spare.was_stopped);
        /* Otherwise a rank comes to wait for it, and it is replaced. */
        if (agent->courier.process.pid && !agent->processes && !agent->ending)
            keel_wake_if_stopped(agent, "the courier", agent->courier.process.pid,
                                 &agent->courier.was_stopped);
        keel_hosting_wake_servers(agent);
    }
    if (agent->board && !agent->ending && !agent->rejoining) {
        period_ns =
            KEEL_GREATER(KEEL_LESSER(soonest(limits_of(agent, 0)) / 8, LONGEST_PERIOD), SHORTEST_PERIOD);
        keel_ranks_look(agent, at_processes);
        int64_t lasted_ns = trouble_ns(agent);
        /* Each alarm costs the controller a message to every node. */
        int64_t pause_ns = KEEL_LESSER(lasted_ns / 16, KEEL_SECOND) + agent->config->nnodes * KEEL_MS;
        if (lasted_ns && now >= vigil->alarm_at_ns) {
            vigil->alarm_at_ns = now + pause_ns;
            raise_alarm(agent);
        }
    }
    keel_timer_set(vigil->timer, period_ns);
}

void keel_vigil_on_job_control(struct keel_agent *agent)
{
    keel_ranks_look(agent, true);
    agent->vigil.alarm_at_ns = 0;
    keel_timer_set(agent->vigil.timer, KEEL_TIME_TO_SUSPEND);
}

int keel_vigil_start(struct keel_agent *agent, struct keel_error *err)
{
    if (!(agent->vigil.timer = evtimer_new(agent->base, on_timer, agent)))
        return keel_fail_nomem(err);
    keel_timer_set(agent->vigil.timer, SHORTEST_PERIOD);
    return KEEL_OK;
}

void keel_vigil_stop(struct keel_agent *agent)
{
    if (agent->vigil.timer)
        event_free(agent->vigil.timer);
    agent->vigil.timer = NULL;
}
