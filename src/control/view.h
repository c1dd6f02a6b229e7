/* What the agents of a job agree on, and what they send each other. All of it is plain bytes, the same on
 * x86-64 and aarch64; the link's greeting keeps other releases out.
 *
 * A node is an agent's number (--node-rank), a member is one life of an agent, and a place is a run of
 * ranks that one member hosts. At the founding node n holds place n, and the last nodes are spare. */
#pragma once

#include "control/recovery.h"
#include "control/saving_types.h"

#define KEEL_NO_PLACE (-1)
#define KEEL_MOST_LEFT_OUT 64

enum keel_exit { KEEL_EXIT_FINISHED = 0, KEEL_EXIT_FAILED = 1, KEEL_EXIT_USAGE = 2, KEEL_EXIT_SAVED = 75 };

/* Shared and never changed once made. */
struct keel_blob {
    size_t users, size;
    alignas(8) char data[];
};

/* Zeroed, with one user. It does not fail: see base/allocate.h. */
struct keel_blob *keel_blob_create(size_t size);
struct keel_blob *keel_blob_share(struct keel_blob *blob); /* takes NULL */
void keel_blob_drop(struct keel_blob *blob);               /* takes NULL */

struct keel_contact {
    char address[64]; /* numeric */
    int32_t port;
};

struct keel_seat {
    uint64_t member; /* 0 while the seat is empty */
    int32_t node, place;
    struct keel_contact contact; /* an empty seat keeps its last */
    uint8_t retired;
    char host[67];
};

/* The founding, which never changes, or what a shape makes of it. The first rank of each place, and the
 * world's size, follow the seats. */
struct keel_roster {
    char job_id[48];
    int32_t nodes, places;
    struct keel_seat seats[];
};

const int32_t *keel_roster_first_ranks(const struct keel_roster *roster);
int keel_roster_world(const struct keel_roster *roster);

/* World ranks. News names these and not places, which a downgrade numbers anew. */
struct keel_rank_span {
    int32_t first, count;
};

/* None for KEEL_NO_PLACE. */
struct keel_rank_span keel_ranks_of_place(const int32_t *first_ranks, int place);
struct keel_rank_span keel_roster_ranks(const struct keel_roster *roster, int place);

/* Views are ordered by term, then version. */
struct keel_stamp {
    uint64_t term, version;
};

struct keel_ending {
    uint8_t begun;
    uint8_t over; /* every member's ranks are gone, and `status` is final */
    int32_t status, signal;
};

/* The places of the founding that a downgrade has left out, in rising order. The others are numbered anew,
 * and so are their ranks. */
struct keel_shape {
    uint32_t changes; /* since the founding */
    int32_t count, left_out[KEEL_MOST_LEFT_OUT];
};

/* The job's state as a whole. It holds only the seats that have changed since the founding, and only the
 * news that some member may lack, so its size does not grow with the job. */
struct keel_view {
    struct keel_stamp stamp;
    int32_t controller; /* a node */
    int32_t vacancies;  /* places that wait for a member */
    struct keel_shape shape;
    struct keel_course course;
    struct keel_ending ending;
    struct keel_saving saving;
    uint64_t news_count; /* since the founding */
    uint32_t changes, news_size;
    /* `changes` of struct keel_change by rising node, then `news_size` bytes of struct keel_item */
};

struct keel_change {
    struct keel_seat seat;
    uint64_t member_before; /* in the last agreed view: both memberships must have a majority for this one */
};

/* A member reports to the controller, which puts news into the view. Every member gets all news, in the same
 * order. Where a kind is both, the report becomes the news. */
enum keel_item_kind {
    /* Reports. */
    KEEL_ITEM_EVENT, /* event, for the recovery; see keel_event_is_news for those that come back */
    KEEL_ITEM_BUSY,  /* busy_ns: ranks of the node have declared long work until so far from now */
    KEEL_ITEM_DONE,  /* end.status: the node's ranks are gone, after the ending has begun */
    KEEL_ITEM_WISH,  /* wish: for a save, while the ranks run on */
    KEEL_ITEM_HAVE,  /* answer: to a round of saving or loading */
    /* Both. */
    KEEL_ITEM_NOTE,  /* the text means something to agents only */
    KEEL_ITEM_END,   /* end: the job is to end; the text says why */
    KEEL_ITEM_UNFIT, /* the node should be retired; the text says why. Its news is KEEL_ITEM_LOST. */
    KEEL_ITEM_ORDER, /* order: of a manager or an operator; the news has the answer */
    /* News. */
    KEEL_ITEM_MOOT,      /* a report that came too late to matter */
    KEEL_ITEM_STAND_IN,  /* stand_in: in this round the place is written from its copies */
    KEEL_ITEM_SAVED,     /* saved */
    KEEL_ITEM_LOADED,    /* loaded: by all holders; the text is the path */
    KEEL_ITEM_LOST,      /* loss; the text may say more */
    KEEL_ITEM_SEATED,    /* loss.node has joined, or holds loss.ranks now */
    KEEL_ITEM_RESTART,   /* restart: why all ranks start again */
    KEEL_ITEM_WEDGED,    /* rank has not come to the recovery */
    KEEL_ITEM_ABSENT,    /* rank has exited but is needed: its agent reports that as a death */
    KEEL_ITEM_RUNNING,   /* step */
    KEEL_ITEM_RECOVERED, /* recovered */
    KEEL_ITEM_VERDICT,   /* verdict */
    KEEL_ITEM_OFFER,     /* offer */
    KEEL_ITEM_PAUSED,    /* step */
    KEEL_ITEM_RESHAPED,  /* reshaped */
};

enum keel_loss {
    KEEL_LOSS_CLOSED, /* its agent is gone */
    KEEL_LOSS_SILENT,
    KEEL_LOSS_UNFIT,   /* it failed its health check */
    KEEL_LOSS_FAILING, /* its ranks kept failing */
    KEEL_LOSS_MOVED,   /* by order */
};

struct keel_item {
    uint32_t kind;
    uint32_t size;   /* of the text, which is followed by a NUL and padded to 8 bytes */
    uint64_t origin; /* the member that reported it, or 0 */
    uint64_t report; /* its number among that member's reports */
    uint64_t number; /* among the news, from 1 */
    uint32_t
        start; /* in a report: the course's `starts` under which its ranks run. 0 if that is no matter. */
    union {
        struct keel_event event;
        int64_t busy_ns;
        int32_t rank, restart;
        uint64_t step;
        struct keel_recovered recovered;
        struct keel_saving_answer answer;
        struct keel_save_result saved;
        struct keel_loaded loaded;
        struct {
            uint32_t round, why;
            uint64_t step; /* that is due, or 0 */
        } wish;
        struct {
            uint32_t round;
            int32_t place;
        } stand_in;
        struct {
            int32_t status, signal;
            int32_t save; /* an enum keel_save_reason; with none, a failure is still saved from */
        } end;
        struct {
            int32_t node, cause;
            struct keel_rank_span ranks;
            uint8_t harmless; /* it had no ranks, or they had finished */
            char host[67];
        } loss;
        struct {
            int32_t kind, culprit;      /* a rank, or -1 for a link */
            struct keel_rank_span lost; /* the ranks of the lost place that it is about, or none */
            uint8_t after_loop;
            uint64_t step;
        } verdict;
        struct {
            int32_t strategy; /* KEEL_STRATEGY_NONE attaches a manager */
            int32_t node;     /* to migrate */
            uint32_t epoch;   /* of the offer that it answers, or 0 */
            int32_t answer;
            uint64_t ticket; /* its origin's */
        } order;
        struct {
            uint32_t strategies, epoch;
        } offer;
        struct {
            int32_t errand;
            int32_t places, world; /* 0 if the errand is called off */
        } reshaped;
    };
};

static inline bool keel_event_is_news(enum keel_event_type type)
{
    return type == KEEL_EV_DIED || type == KEEL_EV_DIFFERS || type == KEEL_EV_TROUBLE ||
           type == KEEL_EV_LINK_DOWN || type == KEEL_EV_FAILED;
}

static inline const char *keel_item_text(const struct keel_item *item)
{
    return (const char *)(item + 1);
}

enum keel_packet_type {
    /* Joining. */
    KEEL_PACKET_JOIN,    /* blob: struct keel_application */
    KEEL_PACKET_WAIT,    /* the founder has the application, and waits for other nodes */
    KEEL_PACKET_INVITE,  /* blob: the controller's struct keel_seat */
    KEEL_PACKET_REFUSE,  /* number: the exit status; blob: why */
    KEEL_PACKET_ASK,     /* for the next two; number: the sender has the roster */
    KEEL_PACKET_ROSTER,  /* blob; number: it is to be passed on */
    KEEL_PACKET_BAGGAGE, /* blob: what the agents made of the first `number` news */
    /* Agreeing. */
    KEEL_PACKET_PROPOSE,  /* blob: a view */
    KEEL_PACKET_COMMIT,   /* blob: a view that a majority has accepted */
    KEEL_PACKET_ACCEPTED, /* number: the version committed here; more: the news seen */
    KEEL_PACKET_REPORTS,  /* blob: items */
    KEEL_PACKET_RECEIVED, /* number: the last report taken in this term */
    KEEL_PACKET_CAMPAIGN, /* number: the term */
    KEEL_PACKET_VOTE,     /* number: the term; blob: the voter's view, if newer; more: it is committed */
    /* Watching. */
    KEEL_PACKET_BEAT,
    KEEL_PACKET_PING,     /* number: a member that seems silent, or 0 */
    KEEL_PACKET_PONG,     /* number: whether the sender leads; more: whether it has given up for want of a
                             majority */
    KEEL_PACKET_GONE,     /* number: the member that a packet was for; another lives at its address */
    KEEL_PACKET_EXPELLED, /* the receiver is no member any more */
    /* Between agents, past the decisions. */
    KEEL_PACKET_FENCE,
    KEEL_PACKET_AWAITED,
    KEEL_PACKET_LOOK,      /* for the next; number: the gathering; more: a world rank */
    KEEL_PACKET_STACK,     /* the same numbers; blob: JSON, or none */
    KEEL_PACKET_RECORD,    /* save your records; number: the request */
    KEEL_PACKET_RECORDED,  /* the same number; blob: the file's path, or none */
    KEEL_PACKET_PROBE,     /* connect to a rank; number: the probing; more: the way, and a world rank */
    KEEL_PACKET_PROBED,    /* the same number; more: the way, and an errno */
    KEEL_PACKET_ALARM,     /* to the controller: a rank here has waited long, or is stopped */
    KEEL_PACKET_INQUEST,   /* likewise: the end of a rank here waits for an audit */
    KEEL_PACKET_CLEARED,   /* it may be told; number: the world rank; more: the epoch */
    KEEL_PACKET_SURVEY,    /* number: the survey; blob: the accounts wanted, or none for all */
    KEEL_PACKET_STANDINGS, /* number: the survey; more: the place; blob: its ranks', then accounts */
};

struct keel_packet {
    uint32_t type;
    int32_t node;      /* the sender's */
    uint64_t from, to; /* members; `to` is 0 for whoever listens at a contact */
    uint64_t job;      /* the founding member, or 0 from one who has yet to join */
    uint64_t term;     /* the highest that the sender has voted in or followed */
    struct keel_stamp accepted;
    uint64_t number, more;
    struct keel_blob *blob; /* or NULL */
};

struct keel_application {
    struct keel_seat seat;
    int32_t nodes, spares, ranks;
    int32_t unchecked; /* --mismatch-check is off: where only some ranks check, the others get wrong data */
};

/* A view with its roster. Both stay someone else's. */
struct keel_scene {
    const struct keel_roster *roster;
    const struct keel_view *view;
};

const struct keel_seat *keel_scene_seat(struct keel_scene scene, int node);

/* NULL while the place is vacant, and for one that the job does not have in its present shape. */
const struct keel_seat *keel_scene_holder(struct keel_scene scene, int place);

/* The nearest member after a node on the ring, or with step -1 before it. That may be its own. */
const struct keel_seat *keel_scene_neighbour(struct keel_scene scene, int node, int step);
