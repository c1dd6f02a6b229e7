/* A gathering asks each rank's agent for a look. That has the rank sample itself, and works out the frames
 * on a thread, since symbols take a while to read. */
#include "agent/stacks.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent/frames.h"
#include "agent/internal.h"
#include "base/memfd.h"
#include "base/thread.h"
#include "board/bell.h"
#include "control/bytes.h"

#define TIME_TO_GATHER (500 * KEEL_MS)
#define TIME_TO_LOOK (450 * KEEL_MS)
#define LARGEST_ANSWER (128 * KEEL_KIB)

struct keel_gathering {
    struct keel_gathering *next;
    struct keel_agent *agent;
    struct event *timer;
    uint64_t id;
    int missing;
    json_t *stacks;
    keel_stacks_done *done;
    void *context;
};

struct keel_look {
    struct keel_look *next;
    struct keel_agent *agent;
    struct keel_packet request; /* number: the gathering; more: the world rank */
    uint64_t connection;        /* the serial of the one that owes a sample, or 0 */
    struct event *timer, *readable;
    int sockets[2]; /* the thread sends ever better answers to the first, and then closes the second */
    struct keel_blob *answer;
};

/* The thread's own: the look may be over before it is. */
struct study {
    pid_t pid;
    int socket;
    bool sampled;
    struct keel_sample sample;
};

static void end_gathering(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_gathering *gathering = context, **link = &gathering->agent->gatherings;
    while (*link != gathering)
        link = &(*link)->next;
    *link = gathering->next;
    event_free(gathering->timer);
    gathering->done(gathering->agent, gathering->stacks, gathering->context);
    free(gathering);
}

static void take_answer(struct keel_agent *agent, const struct keel_packet *answer)
{
    char rank[24];
    struct keel_gathering *gathering = agent->gatherings;
    while (gathering && gathering->id != answer->number)
        gathering = gathering->next;
    if (!gathering)
        return;
    snprintf(rank, sizeof rank, "%d", (int)answer->more);
    if (answer->blob)
        json_object_set_new(gathering->stacks, rank,
                            json_loadb(answer->blob->data, answer->blob->size, 0, NULL));
    if (--gathering->missing == 0)
        keel_timer_set(gathering->timer, 0);
}

static void answer_request(struct keel_agent *agent, const struct keel_packet *request,
                           struct keel_blob *blob)
{
    struct keel_packet answer = {
        .type = KEEL_PACKET_STACK, .number = request->number, .more = request->more, .blob = blob};
    if (request->node == agent->config->node_rank)
        take_answer(agent, &answer);
    else
        keel_peers_send_to(agent->peers, &(struct keel_seat){.member = request->from, .node = request->node},
                           answer);
}

static void end_look(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_look *look = context, **link = &look->agent->looks;
    while (*link != look)
        link = &(*link)->next;
    *link = look->next;
    answer_request(look->agent, &look->request, look->answer);
    if (look->timer)
        event_free(look->timer);
    if (look->readable)
        event_free(look->readable);
    keel_close(&look->sockets[0]);
    keel_close(&look->sockets[1]);
    keel_blob_drop(look->answer);
    free(look);
}

static void on_studied(evutil_socket_t fd, short what, void *context)
{
    struct keel_look *look = context;
    char *text = keel_allocate(1, LARGEST_ANSWER);
    ssize_t size = recv(fd, text, LARGEST_ANSWER, MSG_DONTWAIT);
    if (size > 0) {
        keel_blob_drop(look->answer);
        look->answer = keel_blob_of(text, (size_t)size);
    } else {
        end_look(fd, what, look);
    }
    free(text);
}

/* Takes over the frames. Returns whether the look still wants more. */
static bool hand_in(const struct study *study, json_t *c_frames)
{
    json_t *both = json_pack("{s:o, s:o}", "c", c_frames, "python", keel_python_frames(&study->sample));
    char *text = json_dumps(both, JSON_COMPACT);
    bool sent = text && send(study->socket, text, strlen(text), MSG_NOSIGNAL) > 0;
    json_decref(both);
    free(text);
    return sent;
}

/* Where the agent may not read the process, the kernel still tells which of its functions that sleeps in. */
static void study_from_outside(struct study *study)
{
    char function[128];
    if (!keel_sample_at_rest(&study->sample, study->pid, study->pid) &&
        strlen(keel_thread_file(study->pid, study->pid, "wchan", function, sizeof function)) > 1)
        hand_in(study, json_pack("[s+]", function, " (kernel)"));
}

static void *run_study(void *context)
{
    static pthread_mutex_t libdw = PTHREAD_MUTEX_INITIALIZER; /* which promises no safety between threads */
    struct study *study = context;
    if (!study->sampled)
        study_from_outside(study);
    bool wanted = (study->sample.size || *study->sample.python) && hand_in(study, json_array());
    for (int with_lines = 0; wanted && with_lines < 2; with_lines++) {
        pthread_mutex_lock(&libdw);
        json_t *frames = keel_c_frames(study->pid, &study->sample, with_lines);
        pthread_mutex_unlock(&libdw);
        wanted = json_array_size(frames) > 0 && hand_in(study, json_incref(frames));
        json_decref(frames);
    }
    int socket = study->socket;
    free(study);
    close(socket);
    return NULL;
}

/* Without a sample, the process is looked at from outside. */
static void start_study(struct keel_look *look, pid_t pid, const struct keel_sample *sample)
{
    struct study *study = keel_allocate(1, sizeof *study);
    pthread_t thread;
    study->pid = pid;
    study->socket = look->sockets[1];
    if ((study->sampled = sample != NULL)) {
        memcpy(&study->sample, sample, sizeof *sample);
        study->sample.size = KEEL_LESSER(sample->size, (uint32_t)sizeof sample->stack);
        study->sample.python[sizeof sample->python - 1] = '\0';
    }
    look->connection = 0;
    if (keel_thread_start_with_stack(&thread, 2 * KEEL_MIB, run_study, study)) {
        pthread_detach(thread);
        look->sockets[1] = -1;
    } else {
        free(study);
    }
}

static bool is_stopped(pid_t pid)
{
    char stat[128];
    const char *name_end = strrchr(keel_thread_file(pid, pid, "stat", stat, sizeof stat), ')');
    return name_end && (strncmp(name_end, ") T", 3) == 0 || strncmp(name_end, ") t", 3) == 0);
}

static void look_at(struct keel_look *look, struct keel_page *page, const struct keel_process *process)
{
    const struct keel_connection *connection = process->connection;
    pid_t stopped = look->agent->ranks[process->rank].sight.stopped;
    if (!connection || is_stopped(connection->pid)) {
        start_study(look, connection ? connection->pid : stopped ? stopped : process->pid, NULL);
        return;
    }
    look->connection = connection->serial;
    page->sample_wanted = true;
    keel_bell_fence();
    keel_bell_ring(&page->witness_bell);
}

static void start_look(struct keel_agent *agent, const struct keel_packet *request)
{
    struct keel_page *page = agent->board ? keel_board_page(agent->board, (int)request->more) : NULL;
    const struct keel_process *process = page ? agent->ranks[page - agent->board->pages].process : NULL;
    struct keel_look *look = keel_allocate(1, sizeof *look);
    *look =
        (struct keel_look){.next = agent->looks, .agent = agent, .request = *request, .sockets = {-1, -1}};
    agent->looks = look;
    if (process && process->pid &&
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, look->sockets) == 0 &&
        (look->timer = evtimer_new(agent->base, end_look, look)) &&
        (look->readable = event_new(agent->base, look->sockets[0], EV_READ | EV_PERSIST, on_studied, look)) &&
        event_add(look->readable, NULL) == 0) {
        keel_timer_set(look->timer, TIME_TO_LOOK);
        look_at(look, page, process);
    } else {
        end_look(-1, 0, look);
    }
}

void keel_stacks_on_sample(struct keel_connection *connection, const struct keel_message *notice)
{
    for (struct keel_look *look = connection->agent->looks; look; look = look->next)
        if (look->connection == connection->serial && notice->size == sizeof(struct keel_sample))
            start_study(look, connection->pid, notice->payload);
}

void keel_stacks_on_packet(struct keel_agent *agent, const struct keel_packet *packet)
{
    if (packet->type == KEEL_PACKET_STACK)
        take_answer(agent, packet);
    else
        start_look(agent, packet);
}

static void ask(struct keel_agent *agent, struct keel_packet request)
{
    const struct keel_roster *roster = keel_agent_scene(agent).roster;
    int rank = (int)request.more;
    if (!agent->peers || !roster || (agent->board && keel_board_page(agent->board, rank)))
        start_look(agent, &request);
    else
        keel_peers_send_to_place(
            agent->peers, keel_node_of(keel_roster_first_ranks(roster), roster->places, rank), request);
}

void keel_stacks_gather(struct keel_agent *agent, const int *world_ranks, int count, keel_stacks_done *done,
                        void *context)
{
    struct keel_gathering *gathering = keel_allocate(1, sizeof *gathering);
    count = KEEL_LESSER(count, KEEL_MOST_STACKS);
    *gathering = (struct keel_gathering){.next = agent->gatherings,
                                         .agent = agent,
                                         .timer = evtimer_new(agent->base, end_gathering, gathering),
                                         .id = keel_random_id(),
                                         .missing = count,
                                         .stacks = json_object(),
                                         .done = done,
                                         .context = context};
    agent->gatherings = gathering;
    keel_timer_set(gathering->timer, count > 0 ? TIME_TO_GATHER : 0);
    for (int i = 0; i < count; i++)
        ask(agent, (struct keel_packet){.type = KEEL_PACKET_LOOK,
                                        .node = (int32_t)agent->config->node_rank,
                                        .number = gathering->id,
                                        .more = (uint64_t)world_ranks[i]});
}

void keel_stacks_stop(struct keel_agent *agent)
{
    for (struct keel_look *look = agent->looks, *next; look; look = next) {
        next = look->next;
        end_look(-1, 0, look);
    }
    for (struct keel_gathering *gathering = agent->gatherings, *next; gathering; gathering = next) {
        next = gathering->next;
        end_gathering(-1, 0, gathering);
    }
}
