/* The job's news, as events and messages for the user. Every member gets the same. */
#include "agent/adoption.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "agent/callbacks.h"
#include "agent/custody.h"
#include "agent/hosting.h"
#include "agent/reconfigure.h"
#include "agent/records.h"
#include "agent/spreading.h"
#include "base/json.h"
#include "base/text.h"

/* The innermost frames of the first culprit: Python's if there are any, as they are the user's own. */
static void tell_stack(struct keel_agent *agent, const struct keel_item *news, json_t *event)
{
    enum { MOST_FRAMES = 8 };
    void *first = json_object_iter(json_object_get(event, "stacks"));
    json_t *stacks = json_object_iter_value(first), *frames = json_object_get(stacks, "python");
    if (json_array_size(frames) == 0)
        frames = json_object_get(stacks, "c");
    for (size_t i = 0; i < KEEL_LESSER(json_array_size(frames), MOST_FRAMES); i++) {
        const char *frame = json_string_value(json_array_get(frames, i));
        keel_news_say(agent, news, KEEL_INFO, "  rank %s %s %s", json_object_iter_key(first),
                      i ? "from" : "is in", frame ? frame : "?");
    }
}

/* Takes over the fault. With no news, it is what this node alone has found. */
static void tell_fault(struct keel_agent *agent, const struct keel_item *news, json_t *fault)
{
    keel_records_save(agent, fault);
    keel_manager_on_fault(agent, fault);
    keel_events_write(agent->events, "fault", json_incref(fault));
    keel_news_say(agent, news, KEEL_ERROR, "%s", keel_text_at(fault, "message"));
    if (!news || news->kind != KEEL_ITEM_LOST || !news->loss.harmless)
        keel_spread_fault(agent, keel_text_at(fault, "message"));
    tell_stack(agent, news, fault);
    if (agent->adoption)
        keel_adoption_on_fault(agent, keel_text_at(fault, "message"));
    if (news && keel_cluster_leads(agent->cluster))
        keel_hooks_on_fault(agent, fault);
    json_decref(fault);
}

static void tell_note(struct keel_agent *agent, const struct keel_item *news)
{
    json_t *note = json_loadb(keel_item_text(news), news->size, 0, NULL);
    json_t *fault = json_object_get(note, "fault"), *started = json_object_get(note, "started");
    json_t *suspect = json_object_get(note, "suspect");
    bool foreign = news->origin != agent->member;
    if (fault && keel_hosting_on_note(agent, note))
        tell_fault(agent, news, json_incref(fault));
    if (fault && agent->board && agent->board->epoch && !agent->ending &&
        json_integer_value(json_object_get(note, "halt")) == agent->board->epoch)
        keel_report_halt(agent, fault);
    if (suspect) {
        keel_events_write(agent->events, "suspect", json_incref(suspect));
        keel_news_say(agent, news, KEEL_WARNING, "%s", keel_text_at(suspect, "message"));
        tell_stack(agent, news, suspect);
    }
    keel_stragglers_on_note(agent, note);
    if (started && foreign)
        keel_events_write(agent->events, "started", json_incref(started));
    if (*keel_text_at(note, "say") && foreign && !agent->ending)
        keel_news_say(agent, news, KEEL_WARNING, "%s", keel_text_at(note, "say"));
    if (*keel_text_at(note, "verdict"))
        keel_agent_give_up(agent, "%s", keel_text_at(note, "verdict"));
    if (json_object_get(note, "disorder") && agent->board)
        keel_board_end(agent->board);
    json_decref(note);
}

/* As in " (ranks 4 to 7)". Also adds them to `list`, which may be NULL. */
static const char *describe_ranks(struct keel_rank_span ranks, json_t *list, char text[64])
{
    *text = '\0';
    if (ranks.count <= 0)
        return text;
    int first = ranks.first, last = first + ranks.count - 1;
    for (int rank = first; list && rank <= last; rank++)
        json_array_append_new(list, json_integer(rank));
    snprintf(text, 64, first == last ? "rank %d" : "ranks %d to %d", first, last);
    return text;
}

static json_t *node_fault(json_t *ranks, json_t *hosts, const char *message)
{
    return json_pack("{s:s, s:o, s:o, s:o}", "kind", keel_fault_kind_name(KEEL_FAULT_NODE), "ranks", ranks,
                     "hosts", hosts, "message", keel_json_text(message));
}

static void describe_loss(const struct keel_agent *agent, const struct keel_item *news, char *text,
                          size_t size)
{
    char timeout[32];
    if (news->loss.cause == KEEL_LOSS_CLOSED)
        keel_append(text, size, " is lost: its agent is gone");
    else if (news->loss.cause == KEEL_LOSS_SILENT)
        keel_append(text, size, " is lost: it has not answered within the --node-timeout of %s",
                    keel_format_duration(timeout, agent->config->node_timeout_ns));
    else if (news->loss.cause == KEEL_LOSS_MOVED)
        keel_append(text, size, " is retired as ordered");
    else if (news->loss.cause == KEEL_LOSS_FAILING)
        keel_append(text, size, " is retired: its ranks keep failing");
    else
        keel_append(text, size, " is retired: its --health-check %s",
                    news->size ? keel_item_text(news) : "failed");
}

static void tell_loss(struct keel_agent *agent, const struct keel_item *news)
{
    char message[600], host[sizeof news->loss.host + 1], range[64];
    json_t *ranks = json_array();
    snprintf(host, sizeof host, "%.*s", (int)sizeof news->loss.host, news->loss.host);
    snprintf(message, sizeof message, "node %d on %s", news->loss.node, host);
    keel_append(message, sizeof message, ", with %s,",
                *describe_ranks(news->loss.ranks, ranks, range) ? range : "no ranks");
    describe_loss(agent, news, message, sizeof message);
    if (news->loss.cause == KEEL_LOSS_MOVED)
        keel_events_write(agent->events, "moved",
                          json_pack("{s:i, s:O, s:[o]}", "node", news->loss.node, "ranks", ranks, "hosts",
                                    keel_json_text(host)));
    if (news->loss.cause == KEEL_LOSS_MOVED || (news->loss.harmless && news->loss.cause < KEEL_LOSS_UNFIT)) {
        keel_news_say(agent, news, KEEL_WARNING, "%s", message);
        json_decref(ranks);
    } else {
        tell_fault(agent, news, node_fault(ranks, json_pack("[o]", keel_json_text(host)), message));
    }
    /* No recovery will end the waits of ranks that were asked to stop. */
    if (*range && agent->board && agent->ending == KEEL_SIGNALLED)
        keel_board_end(agent->board);
    if (news->loss.cause < KEEL_LOSS_UNFIT)
        keel_peers_forget(agent->peers, news->loss.node);
}

static void tell_seated(struct keel_agent *agent, const struct keel_item *news)
{
    char range[64];
    if (*describe_ranks(news->loss.ranks, NULL, range))
        keel_news_say(agent, news, KEEL_INFO, "node %d on %.64s takes over %s", news->loss.node,
                      news->loss.host, range);
    else
        keel_log(KEEL_INFO, "node %d on %.64s has joined", news->loss.node, news->loss.host);
}

static void tell_restart(struct keel_agent *agent, const struct keel_item *news)
{
    static const char *const reasons[] = {
        [KEEL_RESTART_NONE] = "",
        [KEEL_RESTART_OUTSIDE_LOOP] = "not all of them are in the loop",
        [KEEL_RESTART_IRREPLACEABLE] =
            ("the job has a process group that is not Keel's, or one-sided memory "
             "from before the loop, or its collectives before the loop exceed --record-limit"),
        [KEEL_RESTART_DIFFERS] = "the code before the loop took another path",
        [KEEL_RESTART_WEDGED] = "a survivor is stuck",
        [KEEL_RESTART_NO_SNAPSHOT] = "no snapshot has survived",
        [KEEL_RESTART_ERRAND] = "the job's nodes change",
        [KEEL_RESTART_UNPAIRED] = ("groups of the same ranks that were made inside the loop may no longer "
                                   "match; make them before the loop"),
    };
    const char *what = agent->adoption ? "all ranks must start again" : "starting all ranks again";
    keel_store_clear(agent->store);
    /* Talk of steps and loops means nothing to a program that knows nothing of Keel. */
    if (keel_agent_course(agent)->joined && !keel_is_unmodified(agent) &&
        (size_t)news->restart < KEEL_COUNT_OF(reasons))
        keel_news_say(agent, news, KEEL_WARNING, "%s, since %s", what, reasons[news->restart]);
    else
        keel_news_say(agent, news, KEEL_WARNING, "%s", what);
}

static void tell_running(struct keel_agent *agent, const struct keel_item *news)
{
    const struct keel_roster *roster = keel_agent_scene(agent).roster;
    int world = keel_roster_world(roster);
    char size[32], nodes[32] = "";
    if (roster->places > 1)
        snprintf(nodes, sizeof nodes, " of %d nodes", roster->places);
    keel_events_write(agent->events, "running", json_pack("{s:I}", "step", (json_int_t)news->step));
    keel_news_say(agent, news, KEEL_INFO, "job %s is running on %d rank%s%s, with %s of shared memory%s",
                  agent->job_id, world, world == 1 ? "" : "s", nodes,
                  keel_format_size(size, agent->memory ? keel_memory_total(agent->memory) : 0),
                  *nodes ? " here" : "");
}

static const char *name_strategy(const struct keel_recovered *recovery)
{
    if (recovery->strategy != KEEL_STRATEGY_RECOVER)
        return keel_strategy_name(recovery->strategy);
    return recovery->restarted ? "restart" : "replace";
}

static const char *explain_inexact(const struct keel_agent *agent, enum keel_strategy strategy)
{
    if (strategy == KEEL_STRATEGY_DOWNGRADE || strategy == KEEL_STRATEGY_UPGRADE)
        return "; with another number of ranks, the run is not the one it would have been";
    if (keel_agent_is_custodial(agent))
        return "; with no sound replica left, the ranks have loaded the application's own checkpoint";
    if (strategy == KEEL_STRATEGY_RETRY)
        return "; the replicas agree again, but the error may have affected the steps before it was found";
    return "; protected state is back, but the code, the data loader or collectives before the loop are not "
           "as they were at first, so the run may now take another course";
}

/* To the microsecond, so that the phases add up. */
static double seconds_between(int64_t from_ns, int64_t to_ns)
{
    int64_t microseconds = to_ns / KEEL_US - from_ns / KEEL_US;
    return (double)microseconds / 1e6;
}

static json_t *describe_phases(const struct keel_recovered *recovery)
{
    return json_pack("{s:f, s:f, s:f, s:f}", "stop", seconds_between(0, recovery->stopped_ns), "start",
                     seconds_between(recovery->stopped_ns, recovery->started_ns), "load",
                     seconds_between(recovery->started_ns, recovery->loaded_ns), "step",
                     seconds_between(recovery->loaded_ns, recovery->took_ns));
}

static void tell_recovered(struct keel_agent *agent, const struct keel_item *news)
{
    const struct keel_recovered *recovery = &news->recovered;
    char took[32];
    json_array_clear(agent->manager.faults);
    keel_events_write(agent->events, "recovered",
                      json_pack("{s:s, s:I, s:f, s:b, s:I, s:o}", "strategy", name_strategy(recovery), "step",
                                (json_int_t)recovery->step, "seconds", seconds_between(0, recovery->took_ns),
                                "exact", recovery->exact, "steps_repeated",
                                (json_int_t)recovery->steps_repeated, "phases", describe_phases(recovery)));
    keel_news_say(agent, news, recovery->exact ? KEEL_INFO : KEEL_WARNING,
                  "recovered in %s at step %" PRIu64 ", with %" PRIu64 " step%s repeated%s",
                  keel_format_duration(took, recovery->took_ns), recovery->step, recovery->steps_repeated,
                  recovery->steps_repeated == 1 ? "" : "s",
                  recovery->exact ? "" : explain_inexact(agent, recovery->strategy));
}

/* -1 if the world rank is not this node's. */
static int local_rank(const struct keel_agent *agent, int world_rank)
{
    return agent->board && !agent->retired && !agent->moving && keel_board_page(agent->board, world_rank)
               ? world_rank - agent->board->first_rank
               : -1;
}

static void tell_verdict(struct keel_agent *agent, const struct keel_item *news)
{
    char who[100], range[64], where[48] = "before its first step", timeout[32];
    int64_t limit = keel_policy_restart_limit(keel_agent_policy(agent));
    if (*describe_ranks(news->verdict.lost, NULL, range))
        snprintf(who, sizeof who, "the node with %s", range);
    else if (news->verdict.culprit < 0)
        snprintf(who, sizeof who, "a link between nodes");
    else
        snprintf(who, sizeof who, "rank %d", news->verdict.culprit);
    if (news->verdict.step != KEEL_NO_STEP)
        snprintf(where, sizeof where, "%s step %" PRIu64, news->verdict.after_loop ? "after" : "at",
                 news->verdict.step);
    agent->culprit = local_rank(agent, news->verdict.culprit);
    if (news->verdict.kind == KEEL_CRASH_LOOP)
        keel_agent_give_up(agent, "giving up: %s has failed %d times %s", who, KEEL_CRASHES_AT_A_STEP, where);
    else if (news->verdict.kind == KEEL_NO_RECOVERY)
        keel_agent_give_up(agent, "the job ends: %s failed, and --on-fault is %s", who,
                           agent->config->on_fault == KEEL_ON_FAULT_DUMP ? "dump" : "exit");
    else if (news->verdict.kind == KEEL_CHOSEN_END)
        keel_agent_give_up(agent, "the job ends: its manager has chosen %s",
                           keel_strategy_name(keel_agent_course(agent)->strategy));
    else if (news->verdict.kind == KEEL_NO_CUSTODIAN)
        keel_agent_give_up(agent,
                           "the job ends unsaved: the application keeps the state, and has not saved it");
    else if (news->verdict.kind == KEEL_NO_CHOICE)
        keel_agent_give_up(agent,
                           "the job ends: its manager has not chosen within the --manager-timeout of %s",
                           keel_format_duration(timeout, agent->config->manager_timeout_ns));
    else if (news->verdict.kind == KEEL_UNPROTECTED)
        keel_agent_give_up(agent,
                           "the job ends: %s failed first, and no state is protected "
                           "(--max-restarts N would start it over)",
                           who);
    else if (news->verdict.kind == KEEL_NO_REPLACEMENT)
        keel_agent_give_up(agent, "giving up: no node has taken over %s within the --replace-timeout of %s",
                           range, keel_format_duration(timeout, agent->config->replace_timeout_ns));
    else
        keel_agent_give_up(agent,
                           "giving up: %s failed, and --max-restarts allows %" PRId64 " recover%s in an hour",
                           who, limit, limit == 1 ? "y" : "ies");
}

void keel_news_tell(struct keel_agent *agent, const struct keel_item *news)
{
    bool about_rank = news->kind == KEEL_ITEM_WEDGED || news->kind == KEEL_ITEM_ABSENT;
    int rank = about_rank ? local_rank(agent, news->rank) : -1;
    keel_custody_on_news(agent, news);
    keel_callbacks_on_news(agent, news);
    if (news->kind == KEEL_ITEM_NOTE && *keel_item_text(news) == KEEL_STORE_NOTE)
        keel_shared_store_on_note(agent, news);
    else if (news->kind == KEEL_ITEM_NOTE && *keel_item_text(news) == KEEL_SETTINGS_NOTE)
        keel_reconfigure_on_note(agent, news);
    else if (news->kind == KEEL_ITEM_EVENT && news->event.type == KEEL_EV_DIFFERS)
        keel_news_say(agent, news, KEEL_WARNING, "rank %d does not start as it did the first time: %s",
                      news->event.rank, keel_item_text(news));
    else if (news->kind == KEEL_ITEM_EVENT || news->kind == KEEL_ITEM_NOTE || news->kind == KEEL_ITEM_END)
        tell_note(agent, news);
    else if (news->kind == KEEL_ITEM_LOST)
        tell_loss(agent, news);
    else if (news->kind == KEEL_ITEM_SEATED)
        tell_seated(agent, news);
    else if (news->kind == KEEL_ITEM_RESTART)
        tell_restart(agent, news);
    else if (news->kind == KEEL_ITEM_RUNNING)
        tell_running(agent, news);
    else if (news->kind == KEEL_ITEM_RECOVERED)
        tell_recovered(agent, news);
    else if (news->kind == KEEL_ITEM_VERDICT)
        tell_verdict(agent, news);
    else if (news->kind == KEEL_ITEM_ORDER || news->kind == KEEL_ITEM_OFFER ||
             news->kind == KEEL_ITEM_PAUSED || news->kind == KEEL_ITEM_RESHAPED)
        keel_manager_on_news(agent, news);
    else if (news->kind >= KEEL_ITEM_STAND_IN && news->kind <= KEEL_ITEM_LOADED)
        keel_saver_on_news(agent, news);
    else if (news->kind == KEEL_ITEM_WEDGED && rank >= 0)
        keel_report_wedged(agent, rank);
    else if (news->kind == KEEL_ITEM_ABSENT && rank >= 0)
        keel_report_absent(agent, rank, -1);
}

static void blame(const struct keel_agent *agent, const struct keel_seat *seat, json_t *ranks, json_t *hosts)
{
    char range[64];
    describe_ranks(keel_roster_ranks(keel_agent_scene(agent).roster, seat->place), ranks, range);
    json_array_append_new(hosts, keel_json_text(seat->host));
}

/* Nodes that refuse connections are gone. If all are only silent, the one against the many is more likely to
 * be the one that is cut off. */
void keel_news_adrift(struct keel_agent *agent, int lost)
{
    struct keel_scene scene = keel_agent_scene(agent);
    const struct keel_seat *own = keel_scene_seat(scene, (int)agent->config->node_rank),
                           *other = keel_scene_seat(scene, lost);
    json_t *ranks = json_array(), *hosts = json_array();
    char message[400];
    int members = 0;
    for (int node = 0; node < scene.roster->nodes; node++) {
        const struct keel_seat *seat = keel_scene_seat(scene, node);
        members += seat->member != 0;
        if (seat->member && keel_peers_was_refused(agent->peers, node))
            blame(agent, seat, ranks, hosts);
    }
    bool gone = json_array_size(hosts) > 0;
    if (!gone)
        blame(agent, members > 2 ? own : other, ranks, hosts);
    snprintf(message, sizeof message,
             "node %d on %s %s, and node %d on %s has no majority of the job's %d nodes in reach", lost,
             other->host, keel_peers_was_refused(agent->peers, lost) ? "is gone" : "does not answer",
             own->node, own->host, members);
    tell_fault(agent, NULL, node_fault(ranks, hosts, message));
}

void keel_news_expelled(struct keel_agent *agent)
{
    struct keel_scene scene = keel_agent_scene(agent);
    char message[200];
    snprintf(message, sizeof message,
             "node %d on %s was given up for lost by the others, and joins the job anew",
             (int)agent->config->node_rank, agent->host);
    if (!scene.view || agent->held) {
        keel_news_say(agent, NULL, KEEL_WARNING, "%s", message);
        return;
    }
    json_t *ranks = json_array(), *hosts = json_array();
    blame(agent, keel_scene_seat(scene, (int)agent->config->node_rank), ranks, hosts);
    tell_fault(agent, NULL, node_fault(ranks, hosts, message));
}
