/* The warm spare: a Python process that has done the slow imports, and forks every rank on request.
 *
 * Its side is python/keel/_spare.py. A request is a process's variables and its pipes; the
 * answer is "PID PROTECTS". A spare that ends before it has answered once is of no use to this command,
 * and the ranks start cold. */
#include "agent/internal.h"

#include <signal.h>
#include <stdlib.h>

#include "base/memfd.h"
#include "wire/socket.h"

void keel_spare_stop(struct keel_agent *agent)
{
    struct keel_spare *spare = &agent->spare;
    if (spare->readable)
        event_free(spare->readable);
    keel_close(&spare->socket);
    keel_pipes_close(&spare->pipes);
    *spare = (struct keel_spare){.socket = -1, .pipes = KEEL_NO_PIPES};
}

struct keel_process *keel_next_unborn(const struct keel_agent *agent)
{
    struct keel_process *process = agent->processes;
    while (process && (process->pid != 0 || process->retired))
        process = process->next;
    return process;
}

/* A spare that cannot be asked is as good as dead, which its socket is then made to say. */
void keel_spare_ask(struct keel_agent *agent)
{
    struct keel_process *process = keel_next_unborn(agent);
    char variables[KEEL_VARIABLES_SIZE];
    if (!process || agent->spare.asked || agent->ending)
        return;
    struct iovec part = {variables, keel_environment_of(agent, process, variables)};
    const struct keel_pipes *pipes = &process->pipes;
    int fds[] = {pipes->output[0], pipes->output[1], pipes->lifeline[0], pipes->lifeline[1]};
    if (keel_socket_send(agent->spare.socket, &part, 1, fds, KEEL_COUNT_OF(fds), NULL) != KEEL_OK)
        shutdown(agent->spare.socket, SHUT_RDWR);
    agent->spare.asked = process->id;
}

bool keel_spare_hear(struct keel_agent *agent)
{
    struct keel_spare *spare = &agent->spare;
    char answer[64], *rest;
    size_t size;
    int fd, rc;
    if (spare->socket < 0 || (rc = keel_socket_receive(spare->socket, answer, sizeof answer - 1, &size, &fd,
                                                       NULL)) == KEEL_PENDING)
        return true;
    answer[rc == KEEL_OK ? size : 0] = '\0';
    long pid = strtol(answer, &rest, 10);
    if (pid <= 0 || !spare->asked)
        return false;
    struct keel_process *process = keel_process_by_id(agent, spare->asked);
    if (process)
        keel_process_born(agent, process, (pid_t)pid);
    else
        kill((pid_t)pid, SIGKILL); /* It was asked for before the node joined anew. */
    spare->asked = 0;
    spare->proven = true;
    keel_spare_ask(agent);
    if (strtol(rest, NULL, 10))
        keel_report_event(agent, 0, (struct keel_event){.type = KEEL_EV_PROTECTS}, NULL);
    return true;
}
