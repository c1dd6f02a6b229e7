/* The server's state. Only its main thread touches it. A rank here is a world rank. */
#pragma once

#include <event2/buffer.h>
#include <event2/event.h>
#include <jansson.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "control/bytes.h"
#include "pmi/channel.h"

struct keel_pmi_client {
    struct keel_pmi_client *next;
    struct keel_pmi_server *server;
    struct bufferevent *outer; /* to the rank; NULL once that has gone */
    struct bufferevent *inner; /* to libpmix; NULL for PMI-1 */
    int rank;                  /* -1 until it has shown that it is one */
    bool finalized;
    bool welcomed;   /* PMIx: libpmix has answered its greeting */
    bool in_barrier; /* PMI-1 */
};

struct keel_pmi_rank {
    int sessions; /* open and not finalized */
    bool called, fenced, exited;
    int64_t vanished_ns; /* when its last session ended without finalizing, or 0 */
};

/* Those who take part in a fence. */
struct keel_pmi_party {
    int count;            /* 0 for the whole job */
    const int32_t *ranks; /* rising */
};

struct keel_pmi_abort {
    int32_t topic, finding, rank, code;
    char text[240];
};

/* At place 0: whether the job's first abort is a cause or a consequence. */
struct keel_pmi_inquest {
    struct keel_pmi_abort call;
    int unanswered;
    bool has_suspect;
    int64_t due_ns; /* when the abort is reported after all, or 0 */
};

struct keel_pmi_server {
    struct event_base *base;
    struct bufferevent *channel;
    struct event *accepting, *ticking;
    int listener;
    struct keel_pmi_limits limits;

    json_t *job;
    const char *namespace, *folder;
    int first_id; /* PMI_ID of this node's first rank */
    int place, places, first, size, world;
    int32_t *first_ranks;

    struct keel_pmi_rank *ranks; /* this node's */
    struct keel_pmi_client *clients;
    bool in_use, failed, blamed, timed_out;

    struct keel_pmi_errand *errands;
    uint64_t last_errand;
    struct keel_pmi_circle *circles;
    struct keel_pmi_wait *waits;
    struct keel_pmi_inquest inquest;
    json_t *keys;               /* PMI-1: all that is known here */
    struct keel_bytes new_keys; /* PMI-1: put since the last barrier */
};

/* Questions between servers begin with one of these. */
enum keel_pmi_topic {
    KEEL_PMI_MODEX,
    KEEL_PMI_ALARM,
    KEEL_PMI_ROLL_CALL,
    KEEL_PMI_ABORT,
    KEEL_PMI_ANYONE_VANISHED
};

/* `data` is NULL after a timeout. */
typedef void keel_pmi_on_result(struct keel_pmi_server *server, void *context, const void *data, size_t size);

/* errands.c */

/* Never NULL, and followed by a NUL. */
void *keel_pmi_copy(const void *data, size_t size);
void keel_pmi_say(struct keel_pmi_server *server, enum keel_log_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void keel_pmi_give_up(struct keel_pmi_server *server, const char *why);
void keel_pmi_ask(struct keel_pmi_server *server, int place, const void *question, size_t size,
                  int64_t timeout_ns, keel_pmi_on_result *on_result, void *context);
void keel_pmi_answer(struct keel_pmi_server *server, uint64_t ticket, const void *answer, size_t size);
void keel_pmi_on_answered(struct keel_pmi_server *server, const struct keel_pmi_message *result);

/* Takes over the finding. */
void keel_pmi_report(struct keel_pmi_server *server, enum keel_pmi_finding kind, json_t *finding);

/* All of the party's ranks on this node have entered. Without data to collect, `part` is NULL. */
void keel_pmi_fence(struct keel_pmi_server *server, struct keel_pmi_party party, const void *part,
                    size_t size, int64_t timeout_ns, keel_pmi_on_result *on_result, void *context);

/* The places with ranks of the party, rising; the caller frees them. */
int32_t *keel_pmi_places_of(const struct keel_pmi_server *server, struct keel_pmi_party party, int *count);
int keel_pmi_place_of(const struct keel_pmi_server *server, int rank);
const char *keel_pmi_host_of(const struct keel_pmi_server *server, int rank);

/* clients.c */
void keel_pmi_clients_on_accept(evutil_socket_t fd, short what, void *server);

/* sessions.c */
void keel_pmi_client_admit(struct keel_pmi_client *client, int rank, const char *protocol);
void keel_pmi_client_finalize(struct keel_pmi_client *client);

/* Takes over a connected socket. */
struct bufferevent *keel_pmi_connection(struct keel_pmi_server *server, int fd);

/* departures.c */
void keel_pmi_on_abort(struct keel_pmi_server *server, enum keel_pmi_finding kind, int rank, int code,
                       const char *text);
void keel_pmi_departures_on_tick(struct keel_pmi_server *server);
void keel_pmi_departures_on_question(struct keel_pmi_server *server, const struct keel_pmi_message *question);

/* pmi1.c and relay.c. Reading returns false if the caller is no rank, or talks nonsense. */
bool keel_pmi1_read(struct keel_pmi_client *client);
bool keel_pmi_relay_read(struct keel_pmi_client *client);

/* attendance.c. A client's waits are told apart by their tags. */
typedef void keel_pmi_time_out(struct keel_pmi_client *client, uint32_t tag);
void keel_pmi_wait_begin(struct keel_pmi_client *client, uint32_t tag, struct keel_pmi_party party,
                         keel_pmi_time_out *time_out);

/* Returns false if the client has been told of a timeout instead. */
bool keel_pmi_wait_end(struct keel_pmi_client *client, uint32_t tag);
void keel_pmi_waits_drop(struct keel_pmi_client *client);
void keel_pmi_waits_time_out(struct keel_pmi_server *server);
void keel_pmi_attendance_on_tick(struct keel_pmi_server *server);
void keel_pmi_attendance_on_question(struct keel_pmi_server *server, const struct keel_pmi_message *question);

static inline bool keel_pmi_is_rank(const struct keel_pmi_server *server, int rank)
{
    return rank >= 0 && rank < server->world;
}

static inline struct keel_pmi_rank *keel_pmi_rank_of(const struct keel_pmi_server *server, int rank)
{
    return rank >= server->first && rank - server->first < server->size ? &server->ranks[rank - server->first]
                                                                        : NULL;
}
