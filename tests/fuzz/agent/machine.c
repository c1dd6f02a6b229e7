/* The machine as the agent sees it. It has no processes, signals or network. Its clock and its random numbers
 * are the same in each run, and a thread has done its work by the time that it is started. */
#include <errno.h>
#include <ftw.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memfd.h"
#include "wire/socket.h"
#include "world.h"

/* Above any real one. */
#define FIRST_PID (1 << 23)

static _Atomic int64_t now_ns;

static struct {
    void (*turn)(struct keel_agent *agent);
    struct keel_agent *agent;
    int death_pipe[2], doors[DOORS];
    pid_t processes;
    bool refuses_threads;
    _Atomic uint64_t draws;
} machine;

/* In place of the C library's, since libevent must see it too. */
__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *time)
{
    int64_t ns = now_ns;
    if (clock != CLOCK_MONOTONIC || !ns)
        return (int)syscall(SYS_clock_gettime, clock, time);
    *time = (struct timespec){ns / KEEL_SECOND, ns % KEEL_SECOND};
    return 0;
}

void machine_pass_time(int64_t ns)
{
    now_ns += ns;
}

/* A listener is a socket over which connections are passed. */
static int open_door(enum door door, int *listener)
{
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    keel_close(&machine.doors[door]);
    machine.doors[door] = ends[0];
    *listener = ends[1];
    return KEEL_OK;
}

int machine_call(enum door door)
{
    int ends[2], type = door == DOOR_OF_DESK ? SOCK_STREAM : SOCK_SEQPACKET;
    CHECK(socketpair(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    CHECK(keel_socket_send(machine.doors[door], &(struct iovec){"", 1}, 1, &ends[1], 1, NULL) == KEEL_OK);
    close(ends[1]);
    return ends[0];
}

struct work {
    void *(*run)(void *), *context;
    sem_t done;
};

static void *do_work(void *context)
{
    struct work *work = context;
    void *result = work->run(work->context);
    sem_post(&work->done);
    return result;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
#define WRAP(name) __typeof__(name) __wrap_##name, __real_##name
WRAP(event_base_loop);
WRAP(fsync);
WRAP(keel_helper_start);
WRAP(keel_memory_destroy);
WRAP(keel_output_append);
WRAP(keel_output_await_ends);
WRAP(keel_output_catch_up);
WRAP(keel_output_start);
WRAP(keel_output_tail);
WRAP(keel_random_id);
WRAP(keel_scribe_start);
WRAP(keel_signals_catch);
WRAP(keel_signals_release);
WRAP(keel_socket_accept);
WRAP(keel_socket_listen);
WRAP(keel_spawn);
WRAP(keel_spawn_pipes);
WRAP(keel_stream_listen);
WRAP(pthread_create);
WRAP(setenv);
WRAP(socket);
WRAP(usleep);
int __wrap_kill(pid_t pid, int signal);
int __wrap_keel_ucx_open(void *base, const void *options, void *ucx, struct keel_error *err);

int __wrap_event_base_loop(struct event_base *base, int flags)
{
    memcpy(machine.death_pipe, machine.agent->death_pipe, sizeof machine.death_pipe);
    machine.turn(machine.agent);
    return __real_event_base_loop(base, flags | EVLOOP_NONBLOCK);
}

int __wrap_keel_signals_catch(struct keel_agent *agent, struct keel_error *err)
{
    (void)err;
    machine.agent = agent;
    agent->signal_fd = eventfd(0, EFD_CLOEXEC);
    return KEEL_OK;
}

void __wrap_keel_signals_release(int status)
{
    (void)status;
}

int __wrap_keel_socket_listen(const char *name, int *listener, struct keel_error *err)
{
    (void)name, (void)err;
    return open_door(DOOR_OF_RANKS, listener);
}

int __wrap_keel_stream_listen(const char *name, int *listener, struct keel_error *err)
{
    (void)name, (void)err;
    return open_door(DOOR_OF_DESK, listener);
}

int __wrap_keel_socket_accept(int listener, int *fd, pid_t *pid, struct keel_error *err)
{
    *pid = FIRST_PID;
    return keel_socket_receive(listener, &(char){0}, 1, &(size_t){0}, fd, err);
}

int __wrap_socket(int domain, int type, int protocol)
{
    (void)domain, (void)type, (void)protocol;
    errno = EAFNOSUPPORT;
    return -1;
}

int __wrap_keel_ucx_open(void *base, const void *options, void *ucx, struct keel_error *err)
{
    (void)base, (void)options, (void)ucx;
    return keel_fail(err, KEEL_ESYS, "this machine has no network");
}

int __wrap_keel_spawn_pipes(struct keel_agent *agent, int rank, int id, const char *log_name,
                            struct keel_pipes *pipes, struct keel_error *err)
{
    (void)agent, (void)rank, (void)id, (void)log_name, (void)err;
    *pipes = KEEL_NO_PIPES;
    return KEEL_OK;
}

int __wrap_keel_spawn(const struct keel_agent *agent, struct keel_launch launch,
                      const struct keel_pipes *pipes, pid_t *pid, struct keel_error *err)
{
    (void)agent, (void)launch, (void)pipes, (void)err;
    *pid = FIRST_PID + ++machine.processes;
    return KEEL_OK;
}

int __wrap_keel_helper_start(struct keel_agent *agent, struct keel_launch launch, struct keel_helper *helper,
                             struct keel_error *err)
{
    helper->pipes = KEEL_NO_PIPES;
    return __wrap_keel_spawn(agent, launch, &helper->pipes, &helper->pid, err);
}

int __wrap_kill(pid_t pid, int signal)
{
    (void)signal;
    CHECK(abs(pid) > FIRST_PID);
    return 0;
}

int __wrap_setenv(const char *name, const char *value, int replace)
{
    (void)name, (void)value, (void)replace;
    return 0;
}

int __wrap_fsync(int fd)
{
    (void)fd;
    return 0;
}

int __wrap_usleep(useconds_t time)
{
    (void)time;
    machine_pass_time(60 * KEEL_SECOND);
    return 0;
}

uint64_t __wrap_keel_random_id(void)
{
    return UINT64_C(1) << 63 | ++machine.draws;
}

/* The agent leaves a board mapped, for threads that do not run here. */
void __wrap_keel_memory_destroy(struct keel_memory *memory)
{
    struct keel_board *board = memory ? keel_memory_board(memory) : NULL;
    __real_keel_memory_destroy(memory);
    if (board)
        munmap(board, keel_board_size(machine.agent->size, board->nodes));
}

/* Without an output, the agent prints its own lines itself. */
int __wrap_keel_output_start(int ranks, struct keel_output **output, struct keel_error *err)
{
    (void)ranks, (void)output, (void)err;
    return KEEL_OK;
}

void __wrap_keel_output_append(struct keel_output *output, const char *path, const char *text)
{
    (void)output, (void)path, (void)text;
}

void __wrap_keel_output_catch_up(struct keel_output *output, int64_t patience_ns)
{
    (void)output, (void)patience_ns;
}

void __wrap_keel_output_await_ends(struct keel_output *output, int64_t patience_ns)
{
    (void)output, (void)patience_ns;
}

void __wrap_keel_output_tail(struct keel_output *output, int rank, int process, char text[KEEL_TAIL_SIZE])
{
    (void)output, (void)rank, (void)process;
    *text = '\0';
}

/* Its thread would never be done. Without one, the agent writes its files itself. */
struct keel_scribe *__wrap_keel_scribe_start(void *state, void (*clear)(void *state), bool apart)
{
    (void)apart;
    machine.refuses_threads = true;
    struct keel_scribe *scribe = __real_keel_scribe_start(state, clear, false);
    machine.refuses_threads = false;
    return scribe;
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *context)
{
    struct work work = {.run = run, .context = context};
    if (machine.refuses_threads)
        return EAGAIN;
    sem_init(&work.done, 0, 0);
    CHECK(__real_pthread_create(thread, attributes, do_work, &work) == 0);
    CHECK(TEMP_FAILURE_RETRY(sem_wait(&work.done)) == 0);
    sem_destroy(&work.done);
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static int remove_file(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void machine_run(char **argv, void (*turn)(struct keel_agent *agent))
{
    char folder[PATH_MAX], variable[PATH_MAX + 16], *variables[] = {variable, NULL}, **usual = environ;
    char *failed_logs;
    struct keel_config config;
    int argc = 0, rest;
    while (argv[argc])
        argc++;
    snprintf(folder, sizeof folder, "%s/keel-fuzz-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir);
    CHECK(mkdtemp(folder));
    snprintf(variable, sizeof variable, "KEEL_LOG_DIR=%s", folder);
    environ = variables;
    memset(&machine, 0, sizeof machine);
    machine.turn = turn;
    machine.doors[DOOR_OF_RANKS] = machine.doors[DOOR_OF_DESK] = -1;
    now_ns = 1000 * KEEL_SECOND;
    CHECK(keel_config_load(&config, argc, argv, &rest, NULL) == KEEL_OK);
    keel_agent_run(&config, argv + rest, &failed_logs);
    now_ns = 0;
    environ = usual;
    free(failed_logs);
    keel_config_free(&config);
    CHECK(machine.death_pipe[0] > 0);
    for (int i = 0; i < 2; i++) {
        close(machine.death_pipe[i]);
        close(machine.doors[i]);
    }
    CHECK(nftw(folder, remove_file, 8, FTW_DEPTH | FTW_PHYS) == 0);
}
