/* A node's ranks derive one socket name from their job. Whichever binds it first starts the agent, and hands
 * it the listening socket; the others' calls queue there meanwhile. */
#include "job/own_agent.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memfd.h"
#include "base/settings.h"
#include "base/text.h"
#include "base/util.h"
#include "job/launchers.h"
#include "wire/socket.h"

/* Between another rank's bind and its listen, the name can be neither called nor taken. */
#define TIME_TO_LISTEN (10 * KEEL_SECOND)

static char socket_name[48];
static pid_t adopted_pid;

struct words {
    char *argv[16];
    size_t count, used;
    char text[2048];
};

__attribute__((format(printf, 2, 3))) static void add_word(struct words *words, const char *format, ...)
{
    char *word = words->argv[words->count++] = words->text + words->used;
    va_list args;
    va_start(args, format);
    words->used += (size_t)vsnprintf(word, sizeof words->text - words->used, format, args) + 1;
    va_end(args);
}

static void write_command(struct words *words, const struct keel_placement *p)
{
    add_word(words, "keel");
    add_word(words, "adopt");
    add_word(words, "%s", socket_name);
    add_word(words, "%d", (int)p->launcher);
    add_word(words, "--nproc-per-node=%d", p->local_size);
    add_word(words, "--nnodes=%d", p->nodes);
    add_word(words, "--node-rank=%d", p->node);
    add_word(words, "--spare-nodes=0");
    if (!p->in_slurm)
        add_word(words, "--standalone");
    if (*p->master)
        add_word(words, "--master-addr=%s", p->master);
    if (p->port)
        add_word(words, "--master-port=%d", p->port);
    if (*p->run)
        add_word(words, "--rdzv-id=%s", p->run);
    /* If the agent gave up before the launcher, the next attempt would begin without the snapshot. */
    if (p->counts_restarts && !getenv("KEEL_MAX_RESTARTS"))
        add_word(words, "--max-restarts=1000000");
    /* No lost node will come back. This leaves time for an election. */
    if (p->restarter == getpid() && !getenv("KEEL_REPLACE_TIMEOUT"))
        add_word(words, "--replace-timeout=10s");
}

/* The program that was installed with this library; else the one on the PATH. */
static const char *find_program(char path[PATH_MAX])
{
    static const char *const places[] = {KEEL_INSTALLED_PROGRAM, "../bin/keel", "keel"};
    char folder[PATH_MAX];
    Dl_info library;
    if (!dladdr(socket_name, &library) || !realpath(library.dli_fname, folder))
        return "keel";
    *strrchr(folder, '/') = '\0';
    for (size_t i = 0; i < KEEL_COUNT_OF(places); i++)
        if (snprintf(path, PATH_MAX, "%s/%s", folder, places[i]) < PATH_MAX && access(path, X_OK) == 0)
            return path;
    return "keel";
}

/* In a session of its own, since launchers kill a rank's whole process group. Returns an errno, or 0. */
static int spawn(char **argv, int listener, int output, pid_t *pid)
{
    char path[PATH_MAX];
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
    posix_spawnattr_setsigmask(&attributes, &none);
    int cause = posix_spawn_file_actions_adddup2(&actions, listener, STDIN_FILENO);
    if (cause == 0)
        cause = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (cause == 0)
        cause = posix_spawnp(pid, find_program(path), &actions, &attributes, argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return cause;
}

/* The command detaches the agent and ends, or prints why it cannot. */
static int start_agent(const struct keel_placement *p, int listener, struct keel_error *err)
{
    struct words words = {0};
    char complaint[sizeof err->text];
    int ends[2];
    pid_t pid;
    if (pipe2(ends, O_CLOEXEC) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot start this node's agent: %s", strerror(errno));
    write_command(&words, p);
    int cause = spawn(words.argv, listener, ends[1], &pid);
    close(ends[1]);
    ssize_t size = cause ? 0 : TEMP_FAILURE_RETRY(read(ends[0], complaint, sizeof complaint));
    close(ends[0]);
    if (cause)
        return keel_fail(err, KEEL_ESYS,
                         "cannot run `keel`, which must be beside libkeel or on the PATH, as this node's "
                         "agent: %s",
                         strerror(cause));
    TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
    return size > 0 ? keel_fail(err, KEEL_EINVAL, "%.*s", (int)size, complaint) : KEEL_OK;
}

static int reach_agent(const struct keel_placement *p, struct keel_client **client, bool *started,
                       struct keel_error *err)
{
    int listener = -1, rc;
    for (int64_t deadline = keel_now() + TIME_TO_LISTEN;; usleep(1000)) {
        *started = keel_socket_listen(socket_name, &listener, NULL) == KEEL_OK;
        rc = keel_client_open(socket_name, client, err);
        if (rc != KEEL_ESYS || *started || keel_now() > deadline)
            break;
    }
    if (rc == KEEL_OK && *started && (rc = start_agent(p, listener, err)) != KEEL_OK)
        keel_client_close(*client);
    keel_close(&listener);
    return rc;
}

static bool has_finalized_mpi(void)
{
    int (*mpi_finalized)(int *), finalized = 0;
    void *address = dlsym(RTLD_DEFAULT, "MPI_Finalized");
    memcpy(&mpi_finalized, &address, sizeof address);
    return address && mpi_finalized(&finalized) == 0 && finalized;
}

/* A launcher may kill all that is left on a node once its ranks are gone, and then the other nodes would
 * lose this one. So the agent keeps the node's last rank here until the job is over. */
static void take_leave(int status, void *unused)
{
    (void)unused;
    struct keel_client *client;
    struct keel_message answer, goodbye = keel_message_of(KEEL_MSG_GOODBYE, 0);
    if (adopted_pid != getpid() || keel_client_open(socket_name, &client, NULL) != KEEL_OK)
        return;
    fflush(stdout);
    fflush(stderr);
    goodbye.header.goodbye.status = status & 0xff;
    goodbye.header.goodbye.is_past_mpi = has_finalized_mpi();
    if (keel_client_ask(client, &goodbye, &answer, NULL) == KEEL_OK)
        keel_message_clear(&answer);
    keel_client_close(client);
}

/* For the same reason the process outlasts its signal until the agent has saved the last snapshot. */
static void die_when_saved(int signal)
{
    struct keel_message notice = keel_message_of(KEEL_MSG_SIGNALLED, 0);
    int socket;
    char end;
    notice.header.status = signal;
    if (adopted_pid == getpid() && keel_socket_connect(socket_name, &socket, NULL) == KEEL_OK &&
        keel_message_send(socket, &notice, NULL) == KEEL_OK)
        while (read(socket, &end, 1) < 0 && errno == EINTR)
            continue;
    sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    raise(signal);
}

static void catch_unless_handled(int signal)
{
    struct sigaction old;
    if (signal && sigaction(signal, NULL, &old) == 0 && old.sa_handler == SIG_DFL)
        sigaction(signal, &(struct sigaction){.sa_handler = die_when_saved}, NULL);
}

static void prepare_to_leave(void)
{
    char dump_signal[32];
    const char *given = getenv("KEEL_DUMP_SIGNAL");
    snprintf(dump_signal, sizeof dump_signal, "%s", given ? given : "");
    keel_trim(dump_signal);
    on_exit(take_leave, NULL);
    catch_unless_handled(SIGTERM);
    catch_unless_handled(keel_signal_of(dump_signal));
}

static struct keel_message hello_of(const struct keel_placement *p)
{
    struct keel_message hello = keel_message_of(KEEL_MSG_HELLO, 0);
    hello.header.hello.rank = p->local_rank;
    hello.header.hello.world_rank = p->rank;
    hello.header.hello.world = p->world;
    hello.header.hello.restarter = p->restarter;
    hello.fd = fcntl(STDERR_FILENO, F_GETFD) == 0 ? STDERR_FILENO : -1;
    return hello;
}

/* An agent that hangs up was an earlier job's, or an earlier attempt's, and has ended meanwhile. */
static int greet(const struct keel_placement *p, struct keel_client **client, struct keel_message *welcome,
                 struct keel_error *err)
{
    struct keel_message hello = hello_of(p);
    for (bool started = false; !started;) {
        int rc = reach_agent(p, client, &started, err);
        if (rc != KEEL_OK || (rc = keel_client_ask(*client, &hello, welcome, err)) == KEEL_OK)
            return rc;
        keel_client_close(*client);
        if (rc != KEEL_EENDED)
            return rc;
    }
    return keel_fail(err, KEEL_EENDED, "this node's agent has ended; it says why on standard error");
}

int keel_own_agent_greet(struct keel_client **client_out, int *local_rank, struct keel_message *welcome,
                         struct keel_error *err)
{
    struct keel_placement placement;
    struct keel_client *client;
    int rc = keel_launcher_place(&placement, err);
    if (rc != KEEL_OK)
        return rc;
    snprintf(socket_name, sizeof socket_name, "keel-%u-%016" PRIx64, (unsigned)geteuid(),
             (uint64_t)XXH3_64bits(placement.identity, strlen(placement.identity)));
    if ((rc = greet(&placement, &client, welcome, err)) != KEEL_OK)
        return rc;
    if (!adopted_pid)
        prepare_to_leave();
    adopted_pid = getpid();
    *client_out = client;
    *local_rank = placement.local_rank;
    return KEEL_OK;
}
