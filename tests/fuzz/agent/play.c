/* A whole agent with two ranks, from its start to its end. If the input begins with '2', the job has a second
 * node. The parts, of which those marked * are sketches (see world.h):
 *   call        a line for the desk, as from `keel ctl` or `keel status`
 *   rank N    * a message from a local rank, or with 2 from the courier. From 128 on, it is of the last
 * epoch. stranger  * a message on a new connection exit N      the rank ends, with the status in two bytes
 *   wait N      10^N ms pass, and 100 s at most
 *   report    * an item from the other node, for the agent as its controller
 *   news      * an item as a view could hold it
 *   packet    * from the other node, of a kind from KEEL_PACKET_FENCE on; `answer` is the same
 *   hangup N    the link from the other node closes, or with 1 the node is gone for good
 *   baggage     what a node gets that joins late
 * The input counts as taken if no call or request is refused. */
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent/reconfigure.h"
#include "base/memfd.h"
#include "control/soundness.h"
#include "world.h"

enum { RANKS = 2, COURIER = RANKS, STRANGER, CLIENTS, TURNS_PER_PART = 4, TURNS_TO_END = 200 };

static struct play {
    const struct part *next, *end;
    struct {
        int fd, process;
    } clients[CLIENTS];
    int calls[MOST_PARTS], call_count;
    int turns, turns_since_end;
    bool refused;
} play;

static void note_refusal(const char *why)
{
    CHECK(why && *why);
    fprintf(stderr, "refused: %s\n", why);
    play.refused = true;
}

/* ---- Ranks ---- */

static void hear_answers(int client)
{
    struct keel_message answer;
    int fd = play.clients[client].fd;
    for (; fd >= 0 && keel_message_receive(fd, &answer, NULL) == KEEL_OK; keel_message_clear(&answer)) {
        if (answer.header.code != KEEL_OK)
            note_refusal(answer.payload);
    }
}

static void connect_client(int client, int process)
{
    hear_answers(client);
    keel_close(&play.clients[client].fd);
    play.clients[client].fd = machine_call(DOOR_OF_RANKS);
    play.clients[client].process = process;
}

static void greet_if_new(int client, int process)
{
    if (play.clients[client].process == process)
        return;
    struct keel_message hello = keel_message_of(KEEL_MSG_HELLO, 0);
    hello.header.hello.rank = client == COURIER ? KEEL_COURIER : client;
    hello.header.hello.process = process;
    connect_client(client, process);
    keel_message_send(play.clients[client].fd, &hello, NULL);
}

static void end_process(struct keel_agent *agent, struct keel_process *process, int status)
{
    process->reaped = true;
    keel_deaths_on_end(agent, process, status);
}

/* New ones join, and those that were killed end. */
static void run_processes(struct keel_agent *agent)
{
    for (struct keel_process *process = agent->processes; process; process = process->next) {
        if (process->retired)
            end_process(agent, process, SIGKILL);
        else
            greet_if_new(process->rank, process->id);
    }
    if (agent->courier.process.pid)
        greet_if_new(COURIER, agent->courier.id);
}

static void send_message(const struct keel_agent *agent, int client, struct sketch sketch)
{
    struct keel_message message = keel_message_of(sketch.kind % 128, agent->course.epoch - sketch.kind / 128);
    fill_fields(&message.header.hello, &message.header + 1, sketch);
    message.payload = sketch.payload.iov_base;
    message.size = sketch.payload.iov_len;
    if (client == STRANGER)
        connect_client(client, 0);
    hear_answers(client);
    keel_message_send(play.clients[client].fd, &message, NULL);
}

static void exit_rank(struct keel_agent *agent, int rank, const struct part *part)
{
    uint16_t status = 0;
    memcpy(&status, part->text, KEEL_LESSER(part->size, sizeof status));
    if (rank < agent->size && agent->ranks[rank].process)
        end_process(agent, agent->ranks[rank].process, status & 0x7f ? status & 0x3f : status & 0xff00);
}

/* ---- The desk ---- */

static void call(const struct part *part)
{
    int fd = play.calls[play.call_count++] = machine_call(DOOR_OF_DESK);
    CHECK(write(fd, part->text, part->size) == (ssize_t)part->size && write(fd, "\n", 1) == 1);
}

/* Each caller gets one line of JSON, at the latest when the agent ends. */
static void check_answer(int fd)
{
    static char text[256 * KEEL_KIB];
    ssize_t size = recv(fd, text, sizeof text, 0);
    CHECK(size > 0 && memchr(text, '\n', (size_t)size) == text + size - 1);
    json_t *answer = json_loadb(text, (size_t)size, 0, NULL);
    CHECK(json_integer_value(json_object_get(answer, "version")) == KEEL_DESK_VERSION);
    if (json_object_get(answer, "error"))
        note_refusal(json_string_value(json_object_get(answer, "error")));
    json_decref(answer);
    close(fd);
}

/* ---- Other agents ---- */

static struct keel_item item_of(struct sketch sketch)
{
    struct keel_item item = {.kind = sketch.kind, .origin = NEIGHBOUR};
    fill_fields(&item.event, &item + 1, sketch);
    return item;
}

static void tell_news(struct keel_agent *agent, struct sketch sketch)
{
    const struct keel_roster *roster = keel_agent_scene(agent).roster;
    struct keel_bytes news = {0};
    keel_items_append(&news, item_of(sketch), sketch.payload.iov_base, sketch.payload.iov_len);
    struct keel_item *item = exact_copy(news.data, news.size);
    if (agent->peers && roster && keel_item_is_sound(roster, item))
        keel_news_tell(agent, item);
    free(item);
    keel_bytes_free(&news);
}

static void unpack(struct keel_agent *agent, const struct part *part)
{
    struct keel_blob *baggage = keel_blob_of(part->text, part->size);
    struct keel_blob *rest = keel_reconfigure_unpack(agent, baggage);
    keel_blob_drop(keel_saver_unpack(agent, rest));
    keel_blob_drop(rest);
    keel_blob_drop(baggage);
}

/* ---- The play ---- */

static void play_part(struct keel_agent *agent, const struct part *part)
{
    struct sketch sketch = sketch_of(part);
    int number = KEEL_GREATER(part_number(part), 0);
    static const int64_t waits_ms[] = {1, 10, 100, 1000, 10000, 100000};
    if (part_is(part, "call"))
        call(part);
    else if (part_is(part, "rank"))
        send_message(agent, number % STRANGER, sketch);
    else if (part_is(part, "stranger"))
        send_message(agent, STRANGER, sketch);
    else if (part_is(part, "exit"))
        exit_rank(agent, number, part);
    else if (part_is(part, "wait"))
        machine_pass_time(waits_ms[KEEL_LESSER((size_t)number, KEEL_COUNT_OF(waits_ms) - 1)] * KEEL_MS);
    else if (part_is(part, "report"))
        neighbour_report(item_of(sketch), sketch.payload);
    else if (part_is(part, "news"))
        tell_news(agent, sketch);
    else if (part_is(part, "packet") || part_is(part, "answer"))
        neighbour_send(sketch, part_is(part, "answer"));
    else if (part_is(part, "hangup"))
        neighbour_hang_up(number == 1);
    else if (part_is(part, "baggage"))
        unpack(agent, part);
}

/* Whatever it has been told, an agent that is to leave does so in time. */
static void wind_up(struct keel_agent *agent)
{
    CHECK(play.turns_since_end < TURNS_TO_END);
    if (play.turns_since_end++ == 0)
        keel_agent_leave(agent, KEEL_EXIT_FAILED);
    else
        machine_pass_time(60 * KEEL_SECOND);
}

/* A part follows once the last has had a few turns to be accepted, read and answered. */
static void turn(struct keel_agent *agent)
{
    if (play.turns++ == 0 && agent->peers)
        neighbour_open(agent);
    neighbour_act();
    run_processes(agent);
    machine_pass_time(10 * KEEL_US);
    if (play.turns % TURNS_PER_PART || play.turns < 2 * TURNS_PER_PART)
        return;
    if (play.next == play.end)
        wind_up(agent);
    else if (!agent->ending || agent->processes || !part_is(play.next, "call"))
        play_part(agent, play.next++);
    else
        play.next++; /* The agent may be gone before it has read the call. */
}

static int count_descriptors(void)
{
    struct pollfd all[256];
    int open = 0;
    for (int fd = 0; fd < (int)KEEL_COUNT_OF(all); fd++)
        all[fd] = (struct pollfd){.fd = fd};
    CHECK(TEMP_FAILURE_RETRY(poll(all, KEEL_COUNT_OF(all), 0)) >= 0);
    for (size_t fd = 0; fd < KEEL_COUNT_OF(all); fd++)
        open += !(all[fd].revents & POLLNVAL);
    return open;
}

bool fuzz(struct input *input)
{
    int descriptors = count_descriptors();
    play = (struct play){.next = input->parts + 1, .end = input->parts + input->count};
    for (int client = 0; client < CLIENTS; client++)
        play.clients[client].fd = -1;
    signal(SIGPIPE, SIG_IGN);
    machine_run((char *[]){"-n", "2", "--nnodes", *input->parts->text == '2' ? "2" : "1", "--master-port",
                           "2000", "--memory-limit", "1MiB", "--", "/proc/self/exe", NULL},
                turn);
    neighbour_close();
    for (int client = 0; client < CLIENTS; client++) {
        hear_answers(client);
        keel_close(&play.clients[client].fd);
    }
    for (int i = 0; i < play.call_count; i++)
        check_answer(play.calls[i]);
    CHECK(count_descriptors() == descriptors);
    return !play.refused;
}
