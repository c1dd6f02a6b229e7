/* Which part of the agent gets what comes in. */
#include "agent/internal.h"

#include <string.h>

#include "agent/custody.h"
#include "agent/exchange.h"
#include "agent/reconfigure.h"
#include "agent/records.h"
#include "agent/stacks.h"

static const struct {
    const char *name;
    void (*serve)(struct keel_agent *agent, struct keel_caller *caller, const json_t *request);
} requests[] = {
    {"status", keel_status_serve},         {"records", keel_records_serve},
    {"events", keel_manager_serve_events}, {"attach", keel_manager_serve_attach},
    {"order", keel_manager_serve_order},   {"fault", keel_manager_serve_fault},
    {"config", keel_settings_serve},       {"reconfigure", keel_reconfigure_serve},
    {"params", keel_custody_serve_params}, {"dump", keel_dump_serve},
};

static bool on_call(struct keel_agent *agent, struct keel_caller *caller, const char *name,
                    const json_t *request)
{
    for (size_t i = 0; i < KEEL_COUNT_OF(requests); i++) {
        if (strcmp(name, requests[i].name) == 0) {
            requests[i].serve(agent, caller, request);
            return true;
        }
    }
    return false;
}

static void on_packet_for_agent(struct keel_agent *agent, const struct keel_packet *packet)
{
    if (packet->type == KEEL_PACKET_FENCE)
        keel_exchange_on_packet(agent, packet);
    else if (packet->type == KEEL_PACKET_AWAITED)
        keel_on_asked_after(agent, packet);
    else if (packet->type == KEEL_PACKET_ALARM)
        keel_vigil_on_alarm(agent);
    else if (packet->type == KEEL_PACKET_INQUEST || packet->type == KEEL_PACKET_CLEARED)
        keel_inquest_on_packet(agent, packet);
    else if (packet->type == KEEL_PACKET_SURVEY || packet->type == KEEL_PACKET_STANDINGS)
        keel_survey_on_packet(agent, packet);
    else if (packet->type == KEEL_PACKET_LOOK || packet->type == KEEL_PACKET_STACK)
        keel_stacks_on_packet(agent, packet);
    else if (packet->type == KEEL_PACKET_PROBE || packet->type == KEEL_PACKET_PROBED)
        keel_probes_on_packet(agent, packet);
    else if (packet->type == KEEL_PACKET_RECORD || packet->type == KEEL_PACKET_RECORDED)
        keel_records_on_packet(agent, packet);
}

static void on_packet(struct keel_agent *agent, const struct keel_packet *packet)
{
    if (packet->type < KEEL_PACKET_FENCE)
        keel_cluster_on_packet(agent->cluster, keel_now(), packet);
    else if (packet->to == agent->member)
        on_packet_for_agent(agent, packet);
    keel_membership_act(agent);
}

static void on_hangup(struct keel_agent *agent, int node, uint64_t member, bool refused)
{
    keel_cluster_on_hangup(agent->cluster, keel_now(), node, member, refused);
    keel_membership_act(agent);
}

static void on_rejection(struct keel_agent *agent, const char *trouble)
{
    keel_agent_give_up(agent, "cannot join the job%s", trouble);
    keel_agent_leave(agent, KEEL_EXIT_USAGE);
}

const struct keel_inputs keel_inputs = {
    .on_report = keel_membership_on_report,
    .on_message = keel_request_serve,
    .on_call = on_call,
    .on_packet = on_packet,
    .on_hangup = on_hangup,
    .on_rejection = on_rejection,
};
