/* The agent as a member of its job: it feeds the cluster's decisions, and does its duties. */
#include "agent/internal.h"

#include <stdio.h>
#include <string.h>

#include "agent/custody.h"
#include "agent/reconfigure.h"

#define TIME_TO_MENTION (5 * KEEL_SECOND)
#define LONGEST_ATTEMPT (120 * KEEL_SECOND)

/* The first attempt lasts a second, and each further one twice as long. Within one it dials at every tick. */
static int64_t time_for_attempts(int64_t attempts)
{
    int64_t total = 0;
    for (int64_t attempt = KEEL_SECOND; attempts-- > 0; attempt = KEEL_LESSER(2 * attempt, LONGEST_ATTEMPT))
        total += attempt;
    return total;
}

void keel_membership_join(struct keel_agent *agent)
{
    const struct keel_config *config = agent->config;
    struct keel_cluster_options options = {.self = {.seat = {.member = agent->member = keel_random_id(),
                                                             .node = (int32_t)config->node_rank,
                                                             .place = KEEL_NO_PLACE,
                                                             .retired = agent->health == KEEL_UNHEALTHY},
                                                    .nodes = (int32_t)config->nnodes,
                                                    .spares = (int32_t)config->spare_nodes,
                                                    .ranks = (int32_t)config->nproc},
                                           .policy = keel_agent_policy(agent),
                                           .dumps = config->on_fault == KEEL_ON_FAULT_DUMP,
                                           .resumes = *config->checkpoints.dir ||
                                                      keel_resume_path(config->checkpoints.resume),
                                           .returns = agent->begun,
                                           .tick_ns = config->node_timeout_ns / KEEL_TICKS_TO_LOSS,
                                           .reach_ns = time_for_attempts(config->retry_times),
                                           .join_ns = config->join_timeout_ns,
                                           .replace_ns = config->replace_timeout_ns};
    options.self.unchecked = config->checks.mismatch == KEEL_CHECK_OFF;
    if (agent->peers)
        options.self.seat.contact = keel_peers_contact(agent->peers);
    snprintf(options.self.seat.host, sizeof options.self.seat.host, "%s", agent->host);
    memcpy(options.job_id, agent->job_id, sizeof options.job_id);
    agent->mention_at_ns = keel_now() + TIME_TO_MENTION;
    if ((agent->cluster = keel_cluster_create(&options, keel_now()))) {
        keel_membership_act(agent);
    } else {
        keel_agent_give_up(agent, "out of memory");
        keel_agent_leave(agent, KEEL_EXIT_FAILED);
    }
}

/* An agent that joins the same job anew keeps its files and its warm spare. */
static void begin(struct keel_agent *agent)
{
    const struct keel_roster *roster = keel_agent_scene(agent).roster;
    struct keel_error err;
    if (!roster || (agent->begun && strcmp(agent->job_id, roster->job_id) == 0))
        return;
    agent->begun = true;
    memcpy(agent->job_id, roster->job_id, sizeof agent->job_id);
    keel_desk_open(agent);
    if (agent->peers && keel_agent_open_job_dir(agent, &err) != KEEL_OK)
        keel_agent_say(agent, KEEL_WARNING, "%s", err.text);
    keel_log(KEEL_INFO, "job %s starts %d ranks of %s", agent->job_id, keel_roster_world(roster),
             agent->adoption ? "another launcher" : agent->command.program);
    keel_place_prepare_starts(agent);
}

/* Without a spare, the ranks need another machine under this node's number. */
static void retire(struct keel_agent *agent)
{
    agent->retired = true;
    keel_place_vacate(agent);
    keel_spare_stop(agent);
    if (keel_agent_scene(agent).view->vacancies == 0)
        return;
    keel_agent_give_up(agent, "this node is retired, and no spare node is there to take over");
    keel_agent_leave(agent, KEEL_EXIT_FAILED);
}

static void rejoin(struct keel_agent *agent)
{
    if (agent->retired || agent->ending) {
        keel_agent_give_up(agent, "the job has given this node up for lost");
        keel_agent_leave(agent, KEEL_EXIT_FAILED);
        return;
    }
    keel_news_expelled(agent);
    keel_place_vacate(agent);
    agent->rejoining = true;
}

static void leave(struct keel_agent *agent, const struct keel_duty *duty)
{
    const char *trouble = agent->peers && !agent->begun ? keel_peers_master_trouble(agent->peers) : "";
    if (duty->text)
        keel_agent_give_up(agent, "%s%s", duty->text, trouble);
    /* Which ranks and hosts a node would have had, only that node knows. */
    if (duty->text && !agent->begun && duty->ending.status == KEEL_EXIT_FAILED)
        keel_events_write(agent->events, "fault",
                          json_pack("{s:s, s:[], s:[], s:o}", "kind", keel_fault_kind_name(KEEL_FAULT_ABSENT),
                                    "ranks", "hosts", "message", keel_json_text(agent->verdict)));
    if (agent->config->on_fault == KEEL_ON_FAULT_EXIT || !keel_custody_dump_alone(agent))
        keel_agent_leave(agent, duty->ending.status);
}

static void send_baggage(struct keel_agent *agent, struct keel_duty *duty)
{
    duty->packet.blob = keel_reconfigure_pack(agent, keel_saver_pack(agent, keel_store_pack(agent->store)));
    keel_peers_send(agent->peers, duty->node, &duty->contact, &duty->packet);
    keel_blob_drop(duty->packet.blob);
}

static void unpack_baggage(struct keel_agent *agent, const struct keel_blob *baggage)
{
    struct keel_error err;
    struct keel_blob *rest = keel_reconfigure_unpack(agent, baggage), *store = keel_saver_unpack(agent, rest);
    int rc = keel_store_unpack(agent->store, store, &err);
    keel_blob_drop(store);
    keel_blob_drop(rest);
    if (rc == KEEL_OK)
        return;
    keel_agent_give_up(agent, "%s", err.text);
    keel_agent_leave(agent, KEEL_EXIT_FAILED);
}

static void do_for_ranks(struct keel_agent *agent, const struct keel_duty *duty)
{
    if (agent->ending)
        return;
    agent->course = duty->course;
    if (duty->kind == KEEL_DO_HOST && agent->board) {
        keel_place_vacate(agent);
        agent->moving = true;
    } else if (agent->moving && (duty->kind == KEEL_DO_ENTER || duty->kind == KEEL_DO_HALT))
        return;
    else if (duty->kind == KEEL_DO_HOST)
        keel_place_take(agent, duty->place);
    else if (duty->kind == KEEL_DO_HALT)
        keel_place_halt(agent);
    else if (duty->kind == KEEL_DO_VACATE)
        retire(agent);
    else if (duty->kind == KEEL_DO_KILL)
        keel_place_restart(agent);
    else if (duty->kind == KEEL_DO_ENTER)
        keel_place_enter(agent);
    else if (duty->kind == KEEL_DO_START)
        agent->start_pending = true;
    else if (duty->kind == KEEL_DO_RESUME)
        keel_place_resume(agent);
}

static void do_duty(struct keel_agent *agent, struct keel_duty *duty)
{
    switch (duty->kind) {
    case KEEL_DO_SEND:
        keel_peers_send(agent->peers, duty->node, &duty->contact, &duty->packet);
        break;
    case KEEL_DO_PACK:
        send_baggage(agent, duty);
        break;
    case KEEL_DO_UNPACK:
        unpack_baggage(agent, duty->packet.blob);
        break;
    case KEEL_DO_BEGIN:
        begin(agent);
        break;
    case KEEL_DO_TELL:
        keel_news_tell(agent, duty->news);
        break;
    case KEEL_DO_END:
        keel_ending_agreed(agent, duty->ending);
        break;
    case KEEL_DO_EXIT:
        leave(agent, duty);
        break;
    case KEEL_DO_ADRIFT:
        keel_news_adrift(agent, duty->lost);
        break;
    case KEEL_DO_REJOIN:
        rejoin(agent);
        break;
    default:
        do_for_ranks(agent, duty);
    }
}

/* A duty may lead to a report, whose own duties then queue behind the rest. */
void keel_membership_act(struct keel_agent *agent)
{
    if (agent->in_duties)
        return;
    agent->in_duties = true;
    for (struct keel_duty duty; keel_cluster_next(agent->cluster, &duty);)
        if (!agent->dumps_alone)
            do_duty(agent, &duty);
    agent->in_duties = false;
    keel_place_hold_if_adrift(agent);
    int64_t wake_at_ns = keel_cluster_wake_at(agent->cluster);
    keel_timer_set(agent->cluster_timer, wake_at_ns == KEEL_NEVER ? KEEL_NEVER : wake_at_ns - keel_now());
}

void keel_membership_on_report(struct keel_agent *agent, struct keel_item report, const void *text,
                               size_t size)
{
    if (agent->dumps_alone)
        keel_custody_hear_alone(agent, report, text, size);
    if (!agent->cluster || agent->dumps_alone)
        return;
    keel_cluster_on_report(agent->cluster, keel_now(), report, text, size);
    keel_membership_act(agent);
}

/* A mistyped --node-rank or address would otherwise look like a hang. */
static void mention_long_wait(struct keel_agent *agent)
{
    const struct keel_config *config = agent->config;
    if (agent->begun || !agent->peers || keel_now() < agent->mention_at_ns)
        return;
    agent->mention_at_ns = KEEL_NEVER;
    keel_agent_say(agent, KEEL_INFO, "node %d of %d waits for the others, at %s port %d",
                   (int)config->node_rank, (int)config->nnodes, config->master_addr,
                   (int)config->control_port);
}

void keel_membership_on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    if (!agent->cluster)
        return;
    mention_long_wait(agent);
    keel_place_report_busy(agent);
    keel_cluster_on_timer(agent->cluster, keel_now());
    keel_membership_act(agent);
}
