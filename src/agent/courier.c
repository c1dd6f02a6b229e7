/* Keeping this node's courier running: the process that copies snapshots to and from the buddies.
 * It is no thread of the agent, because libfabric can hang, and takes over signals. */
#include "agent/internal.h"

#include <signal.h>
#include <stdio.h>

void keel_courier_start_if_due(struct keel_agent *agent)
{
    struct keel_courier *courier = &agent->courier;
    const struct keel_board *board = agent->board;
    if (!board || board->nodes == 1 || agent->ending || agent->moving || courier->process.pid ||
        board->epoch <= courier->died_in || !keel_agent_course(agent)->protects)
        return;
    char variable[200], *argv[] = {"keel", "courier", NULL};
    courier->id = ++agent->last_process_id;
    int length = snprintf(variable, sizeof variable, KEEL_AGENT_VARIABLE "=%s:%d:%d", agent->socket_name,
                          KEEL_COURIER, courier->id);
    struct keel_error err;
    if (keel_helper_start(agent,
                          (struct keel_launch){"/proc/self/exe", argv, variable, (size_t)length + 1, 0},
                          &courier->process, &err) == KEEL_OK) {
        keel_log(KEEL_INFO, "the courier is process %d", (int)courier->process.pid);
        return;
    }
    keel_agent_give_up(agent, "cannot start the courier: %s", err.text);
    keel_agent_end(agent, KEEL_EXIT_FAILED, SIGKILL);
}

void keel_courier_stop(struct keel_agent *agent)
{
    if (agent->courier.process.pid)
        kill(agent->courier.process.pid, SIGKILL);
    keel_helper_drop(&agent->courier.process);
    keel_connection_close(agent->courier.connection);
}
