/* Progress while the caller is away: by a thread, or else by keeping the caller's sleeps short. */
#include "fabric/net_internal.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memfd.h"
#include "base/util.h"

/* The thread takes over from a caller that has not polled for this long. */
#define NAP (2 * KEEL_MS)
/* One-sided operations come in series, and waking up for each would double their time. */
#define LINGER (2 * KEEL_MS)
#define LONG_YIELD KEEL_MS
#define LINGER_PAUSE (20 * KEEL_MS)
#define SHORTEST_SLEEP (20 * KEEL_US)
#define LONGEST_SLEEP (2 * KEEL_MS)

/* With nothing to sleep on: the longer it has been quiet, the longer the sleep. */
static int64_t blind_sleep(struct keel_net *net)
{
    int64_t now = keel_now();
    if (net->completions != net->completions_seen || net->active_at == 0)
        net->active_at = now;
    net->completions_seen = net->completions;
    return KEEL_LESSER(SHORTEST_SLEEP + (now - net->active_at) / 16, LONGEST_SLEEP);
}

/* Sleep, unlocked, until the deadline, a kick, or news on `fd`. */
static void doze(struct keel_net *net, int fd, int64_t deadline)
{
    struct pollfd fds[] = {{net->thread.kick_fd, POLLIN, 0}, {fd, POLLIN, 0}};
    int64_t left = deadline - keel_now();
    struct timespec longest = {left / KEEL_SECOND, left % KEEL_SECOND};
    eventfd_t kicks;
    net->thread.sleeps_until = deadline;
    pthread_mutex_unlock(&net->lock);
    if (left <= 0)
        sched_yield();
    else if (ppoll(fds, 2, deadline == KEEL_NEVER ? NULL : &longest, NULL) > 0 && fds[0].revents)
        eventfd_read(fds[0].fd, &kicks);
    /* Waiting for the lock would make a polling caller wake this thread at every unlock. */
    while (net->thread.napping && atomic_exchange(&net->thread.polled, false) &&
           poll(fds, 1, NAP / KEEL_MS) == 0)
        continue;
    pthread_mutex_lock(&net->lock);
    if (fds[1].revents && net->thread.relieved && !LIST_EMPTY(&net->end.windows)) {
        net->thread.looked_at = keel_now();
        net->thread.lingers_until = net->thread.looked_at + LINGER;
    }
}

/* Only on the processor that a sleeping caller has left. A put or get shows no completion at its target, so
 * it is the waking that starts this. */
static bool lingers(struct keel_net *net, bool busy)
{
    struct keel_net_thread *thread = &net->thread;
    if (!thread->relieved || thread->lingers_until == 0)
        return false;
    int64_t now = keel_now();
    /* Where others want the processor, each yield loses it for long, and a sleeper gets it back sooner. */
    if (now - thread->looked_at > LONG_YIELD)
        thread->may_linger_at = now + LINGER_PAUSE;
    thread->looked_at = now;
    if (now > thread->lingers_until || now < thread->may_linger_at)
        thread->lingers_until = 0;
    else if (busy)
        thread->lingers_until = now + LINGER;
    return thread->lingers_until != 0;
}

static void serve(struct keel_net *net)
{
    struct keel_endpoint *end = &net->end;
    uint64_t endings = net->endings;
    bool busy = keel_net_poll(net), lingering = lingers(net, busy);
    bool quiet = !busy && !lingering && end->peers && end->wait_fd >= 0 && keel_endpoint_may_sleep(net);
    keel_net_announce(net, endings);
    if (!end->peers) {
        doze(net, -1, KEEL_NEVER);
    } else if (busy) {
        pthread_mutex_unlock(&net->lock);
        pthread_mutex_lock(&net->lock);
    } else if (quiet) {
        doze(net, end->wait_fd, keel_net_next_retry(net));
    } else {
        doze(net, -1, end->wait_fd >= 0 ? 0 : keel_now() + blind_sleep(net));
    }
}

static void *run(void *context)
{
    struct keel_net *net = context;
    pthread_mutex_lock(&net->lock);
    while (!net->thread.stopping) {
        net->thread.napping = atomic_exchange(&net->thread.polled, false);
        if (net->thread.napping)
            doze(net, -1, keel_now() + NAP);
        else
            serve(net);
    }
    pthread_mutex_unlock(&net->lock);
    return NULL;
}

int keel_net_start_thread(struct keel_net *net, struct keel_error *err)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_mutex_lock(&net->lock);
    net->thread.kick_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int cause = net->thread.kick_fd < 0 ? errno : pthread_create(&net->thread.id, NULL, run, net);
    if (cause != 0)
        keel_close(&net->thread.kick_fd);
    pthread_mutex_unlock(&net->lock);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (cause != 0)
        return keel_fail(err, KEEL_ESYS, "cannot start the network's progress thread: %s", strerror(cause));
    pthread_setname_np(net->thread.id, "keel-net");
    return KEEL_OK;
}

void keel_net_thread_stop(struct keel_net *net)
{
    if (net->thread.kick_fd < 0)
        return;
    pthread_mutex_lock(&net->lock);
    net->thread.stopping = true;
    keel_net_thread_kick(net);
    pthread_mutex_unlock(&net->lock);
    pthread_join(net->thread.id, NULL);
    keel_close(&net->thread.kick_fd);
}

void keel_net_thread_kick(struct keel_net *net)
{
    net->thread.sleeps_until = 0;
    if (net->thread.kick_fd >= 0)
        eventfd_write(net->thread.kick_fd, 1);
}

void keel_net_thread_remind(struct keel_net *net)
{
    if (!net->thread.napping && keel_net_next_retry(net) < net->thread.sleeps_until)
        keel_net_thread_kick(net);
}

int64_t keel_net_rest(struct keel_net *net)
{
    pthread_mutex_lock(&net->lock);
    int64_t longest = net->thread.kick_fd >= 0 || !net->end.peers ? KEEL_NEVER : blind_sleep(net);
    net->thread.polled = false;
    net->thread.relieved = true;
    net->thread.lingers_until = 0; /* or the caller's whole turn would pass for one long yield */
    if (net->thread.napping && net->thread.sleeps_until != 0)
        keel_net_thread_kick(net);
    pthread_mutex_unlock(&net->lock);
    return longest;
}
