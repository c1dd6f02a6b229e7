/* The exchange's state, shared by its files. It lives as long as the agent: letters may come before the place
 * does, and a controller without one still relays. */
#pragma once

#include "agent/exchange.h"
#include "agent/exchange_letter.h"
#include "agent/internal.h"
#include "control/bytes.h"

/* A stream of letters to and from one member, over one kind of link. */
struct keel_lane {
    struct keel_parcel *first; /* of those that wait to leave */
    struct keel_blob *coming;
    size_t arrived;
    uint64_t coming_number;
};

/* What this agent knows of another. */
struct keel_way {
    struct keel_way *next;
    struct keel_seat seat;
    struct keel_lane lanes[2]; /* control, direct */
    bool greeted, heard;
    bool same_architecture;
    struct keel_bytes held; /* letters, until its greeting tells whether UCX reaches it */
    struct keel_ucx_peer *ucx;
};

struct keel_exchange {
    struct keel_agent *agent;
    void (*hear)(struct keel_exchange *exchange, const struct keel_letter *letter, struct keel_blob *data);
    struct event *ticking, *ending, *feeding;
    uint32_t eras[2];              /* of the start, and of the epoch; 0 without a place */
    struct keel_fences *fences[2]; /* the same */

    struct keel_question *asked, *heard;
    uint64_t last_number;
    keel_exchange_server *server;
    void *server_context;

    struct keel_way *ways, **way_of_node;
    uint64_t last_parcel;
    struct keel_ucx *ucx;
    char *ucx_settings; /* with which it was opened, or failed to open; else NULL */
    bool told_architecture;
};

/* exchange_clock.c */
int64_t keel_exchange_tick_ns(const struct keel_exchange *exchange);
int64_t keel_exchange_timeout_ns(const struct keel_exchange *exchange, const struct keel_exchange_call *call);
void keel_exchange_keep_ticking(struct keel_exchange *exchange);

/* Into the log: with PMIxDebug at any level, and else at `debug`. */
void keel_exchange_note(const struct keel_exchange *exchange, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void keel_exchange_note_arrival(const struct keel_exchange *exchange, const struct keel_letter *letter,
                                size_t size, const char *way);

/* exchange_questions.c */
void keel_questions_ask(struct keel_exchange *exchange, int place, struct keel_exchange_call call);
void keel_questions_hear(struct keel_exchange *exchange, const struct keel_letter *letter,
                         struct keel_blob *data);
void keel_questions_tick(struct keel_exchange *exchange);
void keel_questions_work_locally(struct keel_exchange *exchange);
void keel_questions_drop_old(struct keel_exchange *exchange);

/* exchange_ways.c. A letter that finds no way is dropped. The data stays the caller's, and may be NULL. */
void keel_ways_send(struct keel_exchange *exchange, struct keel_letter letter, struct keel_blob *data);
void keel_ways_open_early(struct keel_exchange *exchange);
void keel_ways_on_packet(struct keel_exchange *exchange, const struct keel_packet *packet);
void keel_ways_close(struct keel_exchange *exchange);

/* exchange_direct.c */
void keel_direct_send(struct keel_exchange *exchange, struct keel_way *way, struct keel_letter letter,
                      struct keel_blob *data);
void keel_direct_greet(struct keel_exchange *exchange, struct keel_way *way);
void keel_direct_on_greeting(struct keel_exchange *exchange, struct keel_way *way,
                             const struct keel_letter *letter, const struct keel_blob *data);
void keel_direct_forget(struct keel_way *way);

/* Open or close UCX, if the settings have changed. */
void keel_direct_follow_settings(struct keel_exchange *exchange);
void keel_direct_close(struct keel_exchange *exchange);

/* exchange_parcels.c */
void keel_parcel_send(struct keel_exchange *exchange, struct keel_way *way, bool direct,
                      const struct keel_letter *letter, struct keel_blob *data);
void keel_parcels_on_timer(evutil_socket_t fd, short what, void *exchange);

/* The letter's bytes and then its data, once this piece has made them whole; else NULL. The caller drops it.
 */
struct keel_blob *keel_parcel_assemble(struct keel_way *way, const struct keel_packet *piece);
void keel_parcels_drop(struct keel_way *way);
