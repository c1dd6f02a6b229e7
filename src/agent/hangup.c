/* The signal itself does not tell: a shell passes a hangup on with the same call that its `kill` makes, and
 * may do so before or after the terminal goes. So the job ends if the two come close together. A job that
 * has outlived its terminal without a SIGHUP was meant to. */
#include "agent/hangup.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>

#include "agent/internal.h"
#include "agent/reconfigure.h"
#include "base/memfd.h"
#include "control/bytes.h"

#define CLOSE_TOGETHER (5 * KEEL_SECOND)
#define TIME_BETWEEN_LOOKS (250 * KEEL_MS)

struct keel_terminal {
    struct event *timer;
    int64_t signalled_ns, lost_ns; /* or 0 */
};

static bool has_terminal(void)
{
    int fd = open("/dev/tty", O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    bool has = fd >= 0 || errno == EMFILE || errno == ENFILE || errno == EBUSY;
    keel_close(&fd);
    return has;
}

static bool is_closing(struct keel_terminal *terminal)
{
    if (!terminal->lost_ns && !has_terminal())
        terminal->lost_ns = keel_now();
    return terminal->lost_ns && terminal->signalled_ns &&
           llabs(terminal->lost_ns - terminal->signalled_ns) < CLOSE_TOGETHER;
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    if (is_closing(agent->terminal))
        keel_ending_on_request(agent, SIGHUP);
    else if (!agent->terminal->lost_ns)
        keel_timer_set(agent->terminal->timer, TIME_BETWEEN_LOOKS);
}

void keel_hangup_on_signal(struct keel_agent *agent)
{
    if (agent->terminal)
        agent->terminal->signalled_ns = keel_now();
    if (agent->terminal && is_closing(agent->terminal))
        keel_ending_on_request(agent, SIGHUP);
    else
        keel_reconfigure(agent);
}

bool keel_hangup_matters(void)
{
    struct sigaction inherited;
    bool under_nohup = sigaction(SIGHUP, NULL, &inherited) == 0 && inherited.sa_handler == SIG_IGN;
    return !under_nohup && has_terminal();
}

void keel_hangup_start(struct keel_agent *agent)
{
    if (!agent->on_terminal)
        return;
    agent->terminal = keel_allocate(1, sizeof *agent->terminal);
    agent->terminal->timer = evtimer_new(agent->base, on_timer, agent);
    keel_timer_set(agent->terminal->timer, TIME_BETWEEN_LOOKS);
}

void keel_hangup_stop(struct keel_agent *agent)
{
    if (agent->terminal)
        event_free(agent->terminal->timer);
    free(agent->terminal);
    agent->terminal = NULL;
}
