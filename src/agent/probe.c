#include "agent/internal.h"

#include <netdb.h>
#include <string.h>
#include <unistd.h>

#include "base/memfd.h"
#include "control/bytes.h"

/* The kernel repeats a lost SYN after a second. */
#define TIME_TO_CONNECT (1200 * KEEL_MS)
#define TIME_TO_PROBE (TIME_TO_CONNECT + 500 * KEEL_MS)

/* The answer's `more` has the way above the result. */
#define WAY_SHIFT 32

struct keel_probing {
    struct keel_probing *next;
    struct keel_agent *agent;
    struct event *timer;
    uint64_t id;
    int missing;
    struct keel_findings findings;
    keel_probe_done *done;
    void *context;
};

struct keel_attempt {
    struct keel_attempt *next;
    struct keel_agent *agent;
    struct keel_packet request;
    struct event *event;
    int fd;
};

static void end_probing(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_probing *probing = context, **link = &probing->agent->vigil.probes.probings;
    while (*link != probing)
        link = &(*link)->next;
    *link = probing->next;
    event_free(probing->timer);
    probing->done(probing->agent, &probing->findings, probing->context);
    free(probing);
}

static void take_answer(struct keel_agent *agent, const struct keel_packet *answer)
{
    struct keel_probing *probing = agent->vigil.probes.probings;
    uint64_t way = answer->more >> WAY_SHIFT;
    while (probing && probing->id != answer->number)
        probing = probing->next;
    if (!probing || way >= KEEL_WAYS)
        return;
    probing->findings.results[way] = (int32_t)answer->more;
    if (--probing->missing == 0)
        keel_timer_set(probing->timer, 0);
}

static void answer_request(struct keel_agent *agent, const struct keel_packet *request, int result)
{
    struct keel_packet answer = {.type = KEEL_PACKET_PROBED,
                                 .number = request->number,
                                 .more = request->more >> WAY_SHIFT << WAY_SHIFT | (uint32_t)result};
    if (request->node == agent->config->node_rank)
        take_answer(agent, &answer);
    else
        keel_peers_send_to(agent->peers, &(struct keel_seat){.member = request->from, .node = request->node},
                           answer);
}

static void drop(struct keel_attempt *attempt)
{
    struct keel_attempt **link = &attempt->agent->vigil.probes.attempts;
    while (*link != attempt)
        link = &(*link)->next;
    *link = attempt->next;
    event_free(attempt->event);
    close(attempt->fd);
    free(attempt);
}

static void on_connected(evutil_socket_t fd, short what, void *context)
{
    struct keel_attempt *attempt = context;
    int result = ETIMEDOUT;
    if (what & EV_WRITE)
        getsockopt(fd, SOL_SOCKET, SO_ERROR, &result, &(socklen_t){sizeof result});
    answer_request(attempt->agent, &attempt->request, result);
    drop(attempt);
}

/* Returns its size; or 0 if the ranks have not met, or their provider has addresses of another kind. */
static socklen_t find_address(const struct keel_agent *agent, uint32_t rank, struct sockaddr_storage *found)
{
    const struct keel_meeting *meeting = &agent->meetings[KEEL_PARTY_RANKS];
    struct keel_address address;
    if (!meeting->own ||
        pread(meeting->table, &address, sizeof address, (off_t)(rank * sizeof address)) != sizeof address)
        return 0;
    memcpy(found, address.name, sizeof address.name);
    size_t size = found->ss_family == AF_INET    ? sizeof(struct sockaddr_in)
                  : found->ss_family == AF_INET6 ? sizeof(struct sockaddr_in6)
                                                 : 0;
    return size == address.size ? address.size : 0;
}

/* From the address that this node's ranks use, since the answer has to find its way back there. */
static int open_socket(const struct keel_agent *agent)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM}, *own;
    if (getaddrinfo(agent->board->address, NULL, &hints, &own) != 0)
        return -1;
    int fd = socket(own->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && bind(fd, own->ai_addr, own->ai_addrlen) < 0)
        keel_close(&fd);
    freeaddrinfo(own);
    return fd;
}

static void start_attempt(struct keel_agent *agent, const struct keel_packet *request)
{
    struct sockaddr_storage target = {0};
    socklen_t size = find_address(agent, (uint32_t)request->more, &target);
    int fd = size ? open_socket(agent) : -1;
    if (fd < 0 || (connect(fd, (struct sockaddr *)&target, size) < 0 && errno != EINPROGRESS)) {
        answer_request(agent, request, fd < 0 ? KEEL_NOT_TRIED : errno);
        keel_close(&fd);
        return;
    }
    struct keel_attempt *attempt = keel_allocate(1, sizeof *attempt);
    *attempt = (struct keel_attempt){agent->vigil.probes.attempts, agent, *request,
                                     event_new(agent->base, fd, EV_WRITE, on_connected, attempt), fd};
    agent->vigil.probes.attempts = attempt;
    keel_timer_set(attempt->event, TIME_TO_CONNECT);
}

void keel_probes_on_packet(struct keel_agent *agent, const struct keel_packet *packet)
{
    if (packet->type == KEEL_PACKET_PROBED)
        take_answer(agent, packet);
    else
        start_attempt(agent, packet);
}

static void ask(const struct keel_probing *probing, enum keel_probe_way way, int place, int rank)
{
    struct keel_agent *agent = probing->agent;
    struct keel_packet request = {.type = KEEL_PACKET_PROBE,
                                  .node = (int32_t)agent->config->node_rank,
                                  .number = probing->id,
                                  .more = (uint64_t)way << WAY_SHIFT | (uint32_t)rank};
    const struct keel_seat *holder = keel_scene_holder(keel_agent_scene(agent), place);
    if (holder && holder->member == agent->member)
        start_attempt(agent, &request);
    else if (holder)
        keel_peers_send_to(agent->peers, holder, request);
}

void keel_probe(struct keel_agent *agent, const int ends[2], keel_probe_done *done, void *context)
{
    const struct keel_roster *roster = keel_agent_scene(agent).roster;
    struct keel_probing *probing = keel_allocate(1, sizeof *probing);
    int places[2], third = 0;
    for (int end = 0; end < 2; end++)
        places[end] = keel_node_of(keel_roster_first_ranks(roster), roster->places, ends[end]);
    while (third == places[0] || third == places[1])
        third++;
    *probing = (struct keel_probing){
        .next = agent->vigil.probes.probings,
        .agent = agent,
        .timer = evtimer_new(agent->base, end_probing, probing),
        .id = keel_random_id(),
        .missing = third < roster->places ? KEEL_WAYS : 2,
        .findings = {{ends[0], ends[1]}, {KEEL_NOT_TRIED, KEEL_NOT_TRIED, KEEL_NOT_TRIED, KEEL_NOT_TRIED}},
        .done = done,
        .context = context};
    agent->vigil.probes.probings = probing;
    keel_timer_set(probing->timer, TIME_TO_PROBE);
    for (int end = 0; end < 2; end++) {
        ask(probing, KEEL_PEER_TO_FIRST + end, places[!end], ends[end]);
        if (third < roster->places)
            ask(probing, KEEL_THIRD_TO_FIRST + end, third, ends[end]);
    }
}

void keel_probes_stop(struct keel_agent *agent)
{
    for (struct keel_attempt *attempt = agent->vigil.probes.attempts, *next; attempt; attempt = next) {
        next = attempt->next;
        drop(attempt);
    }
    for (struct keel_probing *probing = agent->vigil.probes.probings, *next; probing; probing = next) {
        next = probing->next;
        end_probing(-1, 0, probing);
    }
}
