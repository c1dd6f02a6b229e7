/* The ends of adopted ranks: learning of them, and holding a rank that must not end yet. */
#include "agent/adoption.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/callbacks.h"
#include "base/error.h"
#include "base/memfd.h"

static void end_vigil(struct keel_pidwatch *vigil)
{
    if (vigil->readable)
        event_free(vigil->readable);
    vigil->readable = NULL;
    keel_close(&vigil->fd);
}

/* Since Linux 6.15 a pidfd keeps the status of a process that has been reaped. Else -1. */
static int status_kept(int pidfd)
{
    enum { PIDFS_MAGIC = 0xff, GET_INFO = 11, INFO_EXIT = 8 };
    struct {
        uint64_t mask, cgroup;
        uint32_t ids[11];
        int32_t status;
    } info = {.mask = INFO_EXIT};
    bool kept = ioctl(pidfd, _IOWR(PIDFS_MAGIC, GET_INFO, info), &info) == 0 && (info.mask & INFO_EXIT);
    return kept ? info.status : -1;
}

/* A program that is through with its loop may well leave by _exit. */
static int status_of(const struct keel_foundling *foundling, const struct keel_page *page)
{
    int status = keel_deaths_status_to_come(foundling->pid);
    if (status < 0)
        status = status_kept(foundling->itself.fd);
    return status >= 0 ? status : page->phase == KEEL_PHASE_EPILOGUE ? 0 : KEEL_UNKNOWN_SIGNAL;
}

static void on_end(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_foundling *foundling = context;
    struct keel_agent *agent = foundling->agent;
    struct keel_process *process = keel_process_by_id(agent, foundling->id);
    int status = process ? status_of(foundling, &agent->board->pages[process->rank]) : 0;
    end_vigil(&foundling->itself);
    if (process) {
        process->reaped = true;
        keel_deaths_on_end(agent, process, status);
    }
}

static void on_restarters_end(evutil_socket_t fd, short what, void *foundling)
{
    (void)fd, (void)what;
    end_vigil(&((struct keel_foundling *)foundling)->restarter);
}

/* KEEL_EENDED if the process is gone already. */
static int keep_vigil(struct keel_foundling *foundling, struct keel_pidwatch *vigil, pid_t pid,
                      event_callback_fn callback, struct keel_error *err)
{
    if ((vigil->fd = (int)syscall(SYS_pidfd_open, pid, 0)) < 0)
        return keel_fail(err, errno == ESRCH ? KEEL_EENDED : KEEL_ESYS,
                         "cannot watch process %d: %s; without `keel run`, Keel needs Linux 5.3, and a "
                         "node's ranks in one PID namespace",
                         (int)pid, strerror(errno));
    vigil->readable = event_new(foundling->agent->base, vigil->fd, EV_READ, callback, foundling);
    return vigil->readable && event_add(vigil->readable, NULL) == 0 ? KEEL_OK : keel_fail_nomem(err);
}

void keel_foundling_forget(struct keel_foundling *foundling)
{
    end_vigil(&foundling->itself);
    end_vigil(&foundling->restarter);
    keel_close(&foundling->held);
    keel_close(&foundling->doomed);
}

int keel_foundling_watch(struct keel_foundling *foundling, pid_t pid, pid_t restarter, struct keel_error *err)
{
    keel_foundling_forget(foundling);
    foundling->pid = pid;
    foundling->parting = false;
    foundling->wanted_ns = 0;
    foundling->restarted = !restarter         ? KEEL_BY_ANYBODY
                           : restarter == pid ? KEEL_BY_NOBODY
                                              : KEEL_BY_RESTARTER;
    if (foundling->restarted == KEEL_BY_RESTARTER)
        keep_vigil(foundling, &foundling->restarter, restarter, on_restarters_end, NULL);
    return keep_vigil(foundling, &foundling->itself, pid, on_end, err);
}

bool keel_foundling_lives(const struct keel_foundling *foundling)
{
    struct pollfd ended = {.fd = foundling->itself.fd, .events = POLLIN};
    return ended.fd >= 0 && poll(&ended, 1, 0) == 0 && keel_deaths_status_to_come(foundling->pid) < 0;
}

static bool any_rank_lives(const struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->ranks[rank].process)
            return true;
    return false;
}

static struct keel_process *process_with_pid(const struct keel_agent *agent, pid_t pid)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->ranks[rank].process && agent->ranks[rank].process->pid == pid)
            return agent->ranks[rank].process;
    return NULL;
}

/* MPI_Finalize waits for all ranks, so those that have not joined by its end have no use for Keel. */
static void excuse_outsiders(struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++) {
        if (agent->adoption->ranks[rank].id || agent->ranks[rank].need != KEEL_RANK_DUE)
            continue;
        agent->ranks[rank].need = KEEL_RANK_SERVED;
        keel_report_exit(agent, rank);
    }
}

/* The last rank is held, unless its launcher has to see it fail in order to start it again. */
void keel_foundlings_on_goodbye(struct keel_connection *connection, int status, bool is_past_mpi)
{
    struct keel_agent *agent = connection->agent;
    struct keel_process *process = process_with_pid(agent, connection->pid);
    int socket = fcntl(connection->socket, F_DUPFD_CLOEXEC, 0);
    keel_connection_close(connection);
    if (process) {
        struct keel_foundling *foundling = &agent->adoption->ranks[process->rank];
        foundling->parting = true;
        keel_deaths_on_end(agent, process, W_EXITCODE(status, 0));
        if (status == 0 && is_past_mpi && !agent->ending)
            excuse_outsiders(agent);
        if (!any_rank_lives(agent) &&
            (status == 0 || agent->ending || foundling->restarted == KEEL_BY_NOBODY)) {
            process->reaped = true;
            foundling->held = socket;
            return;
        }
    }
    keel_close(&socket);
}

/* Also for a rank that has said goodbye already, and is held. */
static struct keel_foundling *foundling_with_pid(const struct keel_agent *agent, pid_t pid)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->adoption->ranks[rank].pid == pid && agent->adoption->ranks[rank].itself.fd >= 0)
            return &agent->adoption->ranks[rank];
    return NULL;
}

void keel_foundlings_on_signalled(struct keel_connection *connection, int signal)
{
    struct keel_agent *agent = connection->agent;
    struct keel_process *process = process_with_pid(agent, connection->pid);
    struct keel_foundling *foundling = foundling_with_pid(agent, connection->pid);
    bool waits =
        foundling && foundling->doomed < 0 && keel_saver_has_state(agent) && keel_signal_dumps(agent, signal);
    if (waits)
        foundling->doomed = fcntl(connection->socket, F_DUPFD_CLOEXEC, 0);
    keel_connection_close(connection);
    if (!waits || !process)
        return;
    /* Its last callbacks run in another thread than the one that waits here. */
    if (keel_callbacks_are_due(agent, process) && (agent->ending || foundling->restarted == KEEL_BY_NOBODY)) {
        keel_ending_on_request(agent, signal);
        return;
    }
    foundling->parting = true;
    if (signal != SIGTERM)
        keel_ending_on_request(agent, signal);
    keel_deaths_on_end(agent, process, signal);
    if (keel_agent_reason_to_save(agent, KEEL_SAVE_ASKED))
        keel_saver_wish(agent);
}

/* In a job that ends they wait for the agent's own end, as the other nodes would lose this one. */
void keel_foundlings_let_die(struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++) {
        struct keel_foundling *foundling = &agent->adoption->ranks[rank];
        struct keel_process *process =
            foundling->doomed < 0 ? NULL : keel_process_by_id(agent, foundling->id);
        if (agent->ending && process && !keel_callbacks_are_due(agent, process)) {
            foundling->parting = process->reaped = true;
            keel_process_retire(agent, process);
        } else if (!agent->ending && !keel_saver_is_busy(agent))
            keel_close(&foundling->doomed);
    }
}
