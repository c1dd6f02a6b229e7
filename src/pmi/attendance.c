/* Finding the ranks that others wait for in a fence.
 *
 * Each server counts how often its ranks have entered the fences of each party. While one waits, it raises
 * alarms with the party's first place, which calls the roll of all the party's places and judges. */
#include "pmi/internal.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"

#define SHORTEST_PAUSE (500 * KEEL_MS)
#define LONGEST_PAUSE (10 * KEEL_SECOND)
/* What a fence gets beyond the timeout if no rank is missing, and what a server gets to answer. */
#define TIME_TO_TRAVEL (10 * KEEL_SECOND)
#define MOST_NAMED 8

enum urgency { EARLY, LONG, OVERDUE, STALLED };

/* Both an alarm and a roll call. The party's ranks follow. */
struct alarm {
    int32_t topic, urgency, waiter, count;
    uint32_t round;    /* of the party's fences, from 1 */
    uint32_t is_first; /* the waiter's first fence of any party */
    int64_t waited_ns;
};

struct absence {
    int32_t rank;
    uint8_t called, exited, unused[2];
};

struct keel_pmi_circle {
    struct keel_pmi_circle *next;
    struct keel_pmi_party party;
    uint32_t *entered; /* by each local rank */
    int64_t alarm_at_ns;
    enum urgency raised;
    /* At the party's first place. */
    struct alarm calling;
    struct keel_bytes absences;
    int unanswered;
    int64_t call_at_ns;
    uint32_t suspected_in;
};

struct keel_pmi_wait {
    struct keel_pmi_wait *next;
    struct keel_pmi_client *client;
    struct keel_pmi_circle *circle;
    keel_pmi_time_out *time_out;
    uint32_t tag, round;
    bool is_first, timed_out;
    int64_t since_ns;
};

static struct keel_pmi_circle *circle_of(struct keel_pmi_server *server, struct keel_pmi_party party)
{
    size_t size = (size_t)party.count * sizeof *party.ranks;
    struct keel_pmi_circle *circle = server->circles;
    while (circle && (circle->party.count != party.count ||
                      (size && memcmp(circle->party.ranks, party.ranks, size) != 0)))
        circle = circle->next;
    if (circle)
        return circle;
    circle = keel_allocate(1, sizeof *circle);
    circle->party.count = party.count;
    circle->party.ranks = keel_pmi_copy(party.ranks, size);
    circle->entered = keel_allocate((size_t)server->size, sizeof *circle->entered);
    circle->next = server->circles;
    return server->circles = circle;
}

void keel_pmi_waits_time_out(struct keel_pmi_server *server)
{
    for (struct keel_pmi_wait *wait = server->waits; wait && server->timed_out; wait = wait->next) {
        if (!wait->timed_out)
            wait->time_out(wait->client, wait->tag);
        wait->timed_out = true;
    }
}

/* The list is in the order of their beginnings. */
void keel_pmi_wait_begin(struct keel_pmi_client *client, uint32_t tag, struct keel_pmi_party party,
                         keel_pmi_time_out *time_out)
{
    struct keel_pmi_server *server = client->server;
    struct keel_pmi_rank *state = keel_pmi_rank_of(server, client->rank);
    struct keel_pmi_circle *circle = circle_of(server, party);
    struct keel_pmi_wait **link = &server->waits;
    while (*link)
        link = &(*link)->next;
    *link = keel_allocate(1, sizeof **link);
    **link = (struct keel_pmi_wait){.client = client,
                                    .circle = circle,
                                    .time_out = time_out,
                                    .tag = tag,
                                    .round = ++circle->entered[client->rank - server->first],
                                    .is_first = !state->fenced,
                                    .since_ns = keel_now()};
    state->fenced = true;
    keel_pmi_say(server, KEEL_DEBUG, "rank %d waits in a fence", client->rank);
    keel_pmi_waits_time_out(server);
}

/* With no tag, all of the client's. */
static bool remove_waits(struct keel_pmi_client *client, const uint32_t *tag)
{
    bool timed_out = false;
    for (struct keel_pmi_wait **link = &client->server->waits, *wait; (wait = *link);) {
        if (wait->client != client || (tag && wait->tag != *tag)) {
            link = &wait->next;
            continue;
        }
        timed_out |= wait->timed_out;
        wait->circle->alarm_at_ns = 0;
        *link = wait->next;
        free(wait);
    }
    return !timed_out;
}

bool keel_pmi_wait_end(struct keel_pmi_client *client, uint32_t tag)
{
    return remove_waits(client, &tag);
}

void keel_pmi_waits_drop(struct keel_pmi_client *client)
{
    remove_waits(client, NULL);
}

static void ask(struct keel_pmi_server *server, int place, struct keel_pmi_circle *circle, struct alarm alarm,
                keel_pmi_on_result *on_result)
{
    struct keel_bytes question = {0};
    keel_bytes_append(&question, &alarm, sizeof alarm);
    if (alarm.count)
        keel_bytes_append(&question, circle->party.ranks, (size_t)alarm.count * sizeof(int32_t));
    keel_pmi_ask(server, place, question.data, question.size, TIME_TO_TRAVEL, on_result, circle);
    keel_bytes_free(&question);
}

static enum urgency urgency_of(const struct keel_pmi_limits *limits, const struct keel_pmi_wait *wait,
                               int64_t waited_ns)
{
    if (waited_ns >= limits->timeout_ns && (wait->is_first || limits->every_fence))
        return waited_ns - TIME_TO_TRAVEL >= limits->timeout_ns ? STALLED : OVERDUE;
    return waited_ns >= limits->suspect_ns ? LONG : EARLY;
}

static void on_alarm_heard(struct keel_pmi_server *server, void *circle, const void *data, size_t size)
{
    (void)server, (void)circle, (void)data, (void)size;
}

static void give_up_on_links(struct keel_pmi_server *server, const struct keel_pmi_wait *wait,
                             int64_t waited_ns)
{
    char why[300], waited[32];
    snprintf(
        why, sizeof why,
        "rank %d has waited in a fence for %s, past the PMIxTimeout, and no rank is known to be missing: "
        "the links between the agents do not carry it",
        wait->client->rank, keel_format_duration(waited, waited_ns));
    keel_pmi_give_up(server, why);
}

void keel_pmi_attendance_on_tick(struct keel_pmi_server *server)
{
    int64_t now = keel_now();
    for (struct keel_pmi_wait *wait = server->waits; wait && !server->blamed; wait = wait->next) {
        struct keel_pmi_circle *circle = wait->circle;
        wait->since_ns = server->limits.on_hold ? now : wait->since_ns;
        int64_t waited_ns = now - wait->since_ns;
        enum urgency urgency = urgency_of(&server->limits, wait, waited_ns);
        if (urgency == STALLED)
            give_up_on_links(server, wait, waited_ns);
        if ((urgency == EARLY && waited_ns < SHORTEST_PAUSE) ||
            (now < circle->alarm_at_ns && urgency <= circle->raised))
            continue;
        circle->raised = urgency;
        circle->alarm_at_ns =
            now + (urgency >= OVERDUE
                       ? SHORTEST_PAUSE
                       : KEEL_LESSER(KEEL_GREATER(waited_ns / 4, SHORTEST_PAUSE), LONGEST_PAUSE));
        ask(server, circle->party.count ? keel_pmi_place_of(server, circle->party.ranks[0]) : 0, circle,
            (struct alarm){KEEL_PMI_ALARM, urgency, wait->client->rank, circle->party.count, wait->round,
                           wait->is_first, waited_ns},
            on_alarm_heard);
    }
}

/* The counts differ for good once a rank has given up a fence at a timeout of its own. */
static bool has_entered(const struct keel_pmi_server *server, const struct keel_pmi_circle *circle, int rank,
                        uint32_t round)
{
    for (const struct keel_pmi_wait *wait = server->waits; wait; wait = wait->next)
        if (wait->circle == circle && wait->client->rank == rank)
            return true;
    return circle->entered[rank - server->first] >= round;
}

static void answer_roll_call(struct keel_pmi_server *server, const struct keel_pmi_circle *circle,
                             uint32_t round, uint64_t ticket)
{
    struct keel_bytes absences = {0};
    for (int i = 0; i < (circle->party.count ? circle->party.count : server->size); i++) {
        int rank = circle->party.count ? circle->party.ranks[i] : server->first + i;
        const struct keel_pmi_rank *state = keel_pmi_rank_of(server, rank);
        if (state && !has_entered(server, circle, rank, round))
            keel_bytes_append(&absences, &(struct absence){rank, state->called, state->exited, {0}},
                              sizeof(struct absence));
    }
    keel_pmi_answer(server, ticket, absences.data, absences.size);
    keel_bytes_free(&absences);
}

static int compare_absences(const void *one, const void *other)
{
    return ((const struct absence *)one)->rank - ((const struct absence *)other)->rank;
}

/* As in "ranks 1 on a, 4 on b". Returns them as a list. */
static json_t *name(const struct keel_pmi_server *server, const struct absence *absences, size_t count,
                    char *text, size_t size)
{
    json_t *ranks = json_array();
    snprintf(text, size, "rank%s", count == 1 ? "" : "s");
    for (size_t i = 0; i < count; i++) {
        json_array_append_new(ranks, json_integer(absences[i].rank));
        if (i < MOST_NAMED)
            keel_append(text, size, "%s %d on %s", i ? "," : "", absences[i].rank,
                        keel_pmi_host_of(server, absences[i].rank));
    }
    if (count > MOST_NAMED)
        keel_append(text, size, " and %zu more", count - MOST_NAMED);
    return ranks;
}

static void accuse(struct keel_pmi_server *server, const struct alarm *alarm, enum keel_pmi_finding finding,
                   const struct absence *absences, size_t count)
{
    char text[1000], time[32];
    json_t *ranks = name(server, absences, count, text, sizeof text);
    if (finding == KEEL_PMI_GONE)
        keel_append(text, sizeof text, " exited with status 0%s, and left rank %d waiting in a fence",
                    absences->called ? "" : " without calling MPI_Init", alarm->waiter);
    else
        keel_append(text, sizeof text, " %s not entered the fence in which rank %d has waited for %s%s",
                    count == 1 ? "has" : "have", alarm->waiter, keel_format_duration(time, alarm->waited_ns),
                    alarm->is_first ? ", as in MPI_Init" : "");
    if (finding == KEEL_PMI_OVERDUE)
        keel_append(text, sizeof text, ": the PMIxTimeout is %s",
                    keel_format_duration(time, server->limits.timeout_ns));
    if (finding == KEEL_PMI_LATE && alarm->is_first && !absences->called)
        keel_append(text, sizeof text, "; if only some ranks start MPI, use --serve-mpi=off");
    /* Ranks wait in MPI_Finalize for as long as another has work left. But so does one that has failed. */
    if (finding == KEEL_PMI_LATE && !alarm->is_first) {
        keel_pmi_say(
            server, KEEL_INFO,
            "%s, as in MPI_Finalize; if rank %d has come early, after an error, they may be waiting for it",
            text, alarm->waiter);
        json_decref(ranks);
    } else {
        keel_pmi_report(server, finding, json_pack("{s:o, s:s}", "ranks", ranks, "message", text));
    }
}

static void judge(struct keel_pmi_server *server, struct keel_pmi_circle *circle)
{
    const struct alarm *alarm = &circle->calling;
    struct absence *absences = (struct absence *)circle->absences.data;
    size_t count = circle->absences.size / sizeof *absences, exited = 0;
    if (count == 0 || server->blamed)
        return;
    qsort(absences, count, sizeof *absences, compare_absences);
    for (size_t i = 0; i < count; i++)
        if (absences[i].exited)
            absences[exited++] = absences[i];
    if (exited) {
        accuse(server, alarm, KEEL_PMI_GONE, absences, exited);
    } else if (alarm->urgency >= OVERDUE) {
        accuse(server, alarm, KEEL_PMI_OVERDUE, absences, count);
    } else if (alarm->urgency == LONG && circle->suspected_in != alarm->round) {
        circle->suspected_in = alarm->round;
        accuse(server, alarm, KEEL_PMI_LATE, absences, count);
    }
}

static void on_roll(struct keel_pmi_server *server, void *context, const void *data, size_t size)
{
    struct keel_pmi_circle *circle = context;
    const struct absence *absences = data;
    for (size_t i = 0; absences && i < size / sizeof *absences; i++)
        if (keel_pmi_is_rank(server, absences[i].rank))
            keel_bytes_append(&circle->absences, &absences[i], sizeof *absences);
    if (--circle->unanswered > 0)
        return;
    judge(server, circle);
    keel_bytes_free(&circle->absences);
}

/* Every waiting node raises alarms, and each call costs a message to all. */
static void call_roll(struct keel_pmi_server *server, struct keel_pmi_circle *circle, struct alarm alarm)
{
    if (circle->unanswered || (keel_now() < circle->call_at_ns && alarm.urgency <= circle->calling.urgency))
        return;
    int32_t *places = keel_pmi_places_of(server, circle->party, &circle->unanswered);
    alarm.topic = KEEL_PMI_ROLL_CALL;
    circle->calling = alarm;
    circle->call_at_ns = keel_now() + SHORTEST_PAUSE / 2 + circle->unanswered * KEEL_MS;
    for (int i = 0; i < circle->unanswered; i++)
        ask(server, places[i], circle, alarm, on_roll);
    free(places);
}

static bool is_sound_alarm(const struct keel_pmi_server *server, const struct alarm *alarm, size_t size)
{
    if (size < sizeof *alarm || size - sizeof *alarm != (size_t)alarm->count * sizeof(int32_t))
        return false;
    const int32_t *ranks = (const int32_t *)(alarm + 1);
    for (int i = 0; i < alarm->count; i++)
        if (!keel_pmi_is_rank(server, ranks[i]) || (i > 0 && ranks[i] <= ranks[i - 1]))
            return false;
    return true;
}

void keel_pmi_attendance_on_question(struct keel_pmi_server *server, const struct keel_pmi_message *question)
{
    const struct alarm *alarm = question->data;
    if (!is_sound_alarm(server, alarm, question->size))
        return;
    struct keel_pmi_circle *circle =
        circle_of(server, (struct keel_pmi_party){alarm->count, (const int32_t *)(alarm + 1)});
    if (alarm->topic == KEEL_PMI_ROLL_CALL) {
        answer_roll_call(server, circle, alarm->round, question->id);
        return;
    }
    keel_pmi_answer(server, question->id, NULL, 0);
    call_roll(server, circle, *alarm);
}
