/* Messages between a rank and its agent, one to a packet of a local SOCK_SEQPACKET socket.
 *
 * The agent answers a request at once or ends the rank; whatever takes time is awaited on the board.
 * The protocol is private: both sides come from one release, which the greeting checks. */
#pragma once

#include <keel/keel.h>

/* A program's libkeel may be of another release than its agent. Raise this in any release that changes a
 * message or the layout of shared memory. */
#define KEEL_WIRE_VERSION 1

/* What the agent sets for each process: "SOCKET:LOCAL_RANK:PROCESS". Past the greeting, ranks in messages
 * are world ranks. */
#define KEEL_AGENT_VARIABLE "KEEL_AGENT"

/* The local rank under which a node's courier greets its agent. It may have any local rank's areas. */
#define KEEL_COURIER (-1)

/* Where a libfabric endpoint is. All zero for a rank that has exited without one. */
struct keel_address {
    uint8_t size;
    char name[127];
};

enum keel_message_type {
    /* Requests. A refusal has a negative `code`, and its reason as the payload. */
    KEEL_MSG_HELLO,   /* hello -> welcome, and the board's descriptor */
    KEEL_MSG_SEGMENT, /* segment -> segment.serial, and a descriptor */
    KEEL_MSG_AREA,    /* area -> a descriptor */
    /* Once board->met_in shows the epoch: -> a descriptor of the sender's party's struct keel_address,
     * by world rank or by node. */
    KEEL_MSG_ADDRESSES,
    KEEL_MSG_LEDGER,  /* -> the descriptor of the rank's; a lack of memory is an answer */
    KEEL_MSG_CUSTODY, /* payload: JSON -> payload: JSON; see agent/custody.c */
    KEEL_MSG_STORE,   /* store; payload: key, NUL, operand -> store.number; payload: value */
    /* Notices. */
    KEEL_MSG_ALIVE,     /* the rank holds its life mutex */
    KEEL_MSG_PROTECTS,  /* the program has state to protect */
    KEEL_MSG_TIMEOUT,   /* timeout_ns: the job's own limit on a collective */
    KEEL_MSG_RELEASE,   /* segment.serial is no longer mapped */
    KEEL_MSG_READY,     /* ready: waits for the loop to begin or go on in this epoch */
    KEEL_MSG_STEP_DONE, /* done: every rank has finished the step */
    KEEL_MSG_HALTED,    /* halted: every rank waits before that step until the board releases the halt */
    KEEL_MSG_TROUBLE,   /* trouble: KEEL_FAULT_MEMORY or KEEL_FAULT_LINK; payload: what has happened */
    KEEL_MSG_CALLBACK,  /* callback; payload: why it has failed */
    KEEL_MSG_KEPT,      /* step: this snapshot is whole, and board->keep_from keeps it */
    KEEL_MSG_LEFT,      /* out of the loop for good */
    KEEL_MSG_DIFFERS,   /* the prologue is not the recorded one; payload: how */
    /* This rank waits for peer, which has exited. Of a peer on another node a rank cannot know that, so it
     * says so after every second in which nothing came, and that node's agent looks. */
    KEEL_MSG_ABSENT,
    KEEL_MSG_ADDRESS,   /* payload: the sender's struct keel_address in this epoch */
    KEEL_MSG_REFILLED,  /* from a courier: its node has what the buddy kept for it, if anything */
    KEEL_MSG_FATAL,     /* fatal: no recovery can help; payload: fatal.culprits ints, then the text */
    KEEL_MSG_SAMPLE,    /* payload: the struct keel_sample that page->sample_wanted asked for */
    KEEL_MSG_SIGNALLED, /* status: a signal that is to kill an adopted rank once this new connection closes */
    KEEL_MSG_GOODBYE,   /* goodbye: an adopted rank is exiting, and waits for this new connection to close */
    KEEL_MSG_UNPAIRED,  /* its groups may not be the ones that the other ranks have; see coll/names.c */
};

enum keel_fault_kind {
    KEEL_FAULT_KILLED,
    KEEL_FAULT_EXITED,
    KEEL_FAULT_STUCK,
    KEEL_FAULT_MISMATCH,
    KEEL_FAULT_MEMORY,
    KEEL_FAULT_LINK, /* as a fatal kind: the data path cannot be set up */
    KEEL_FAULT_NODE,
    KEEL_FAULT_STOPPED,
    KEEL_FAULT_ABSENT,
    KEEL_FAULT_SLOW,
};

enum keel_callback_news {
    KEEL_CALLBACK_ADDED,
    KEEL_CALLBACK_BEGUN,
    KEEL_CALLBACK_RETURNED,
    KEEL_CALLBACK_FAILED,
    KEEL_CALLBACK_SERVED,  /* the summons on its page */
    KEEL_CALLBACK_REMOVED, /* all of them */
};

/* What a process does with the collectives that it calls before the loop. */
enum keel_prologue {
    KEEL_PROLOGUE_RECORD,  /* run them, and keep the results */
    KEEL_PROLOGUE_REPLAY,  /* answer them from the record: the other ranks are in the loop */
    KEEL_PROLOGUE_CONFIRM, /* run them, since all ranks start again, but give the recorded results */
    KEEL_PROLOGUE_INHERIT, /* as RECORD, but a checkpoint's results hold for as long as the calls are alike */
};

/* Memory that the agent keeps for a rank across its processes. */
enum keel_area { KEEL_AREA_SLOT0, KEEL_AREA_SLOT1, KEEL_AREA_RECORD, KEEL_AREAS };

/* In place of a rank: one of the areas in which the courier keeps copies for the previous node's local rank.
 */
#define KEEL_WARD(local_rank) (-1 - (local_rank))

enum keel_store_op {
    KEEL_STORE_SET,
    KEEL_STORE_GET, /* number: whether the key exists */
    KEEL_STORE_ADD, /* number in: the amount; out: the sum */
    KEEL_STORE_APPEND,
    KEEL_STORE_SWAP,   /* operand: the expected value, `number` bytes long, then the new one */
    KEEL_STORE_DELETE, /* number: whether the key existed */
    KEEL_STORE_COUNT,  /* number: how many keys there are */
};

struct keel_header {
    uint32_t version;
    uint32_t type;
    uint32_t epoch;
    int32_t code;
    union {
        struct {
            int32_t rank, process;
            /* With process 0, from a rank that another launcher has started, beside its standard error. */
            int32_t world_rank, world, restarter;
        } hello;
        struct {
            int32_t ranks, nodes, prologue;
            uint8_t replacement;
            uint8_t refill; /* for a courier: the node has taken over from a lost one, and holds nothing */
        } welcome;
        struct {
            uint64_t key, size, serial;
            int32_t members;
            uint8_t shared_out; /* the members reserve its pages, and a lack of memory is an answer */
        } segment;
        struct {
            int32_t rank, which;
            uint64_t size;    /* room to grant, for the caller's own areas */
            uint8_t optional; /* a lack of memory is an answer, not the end of the job */
        } area;
        struct {
            int32_t op;
            int64_t number;
        } store;
        struct {
            uint8_t replaceable; /* a process could take over from this one while the others live on */
            uint8_t drifted;     /* the prologue gave other results than the first time */
            uint64_t first;      /* the loop's first step */
        } ready;
        struct {
            int32_t kind, culprits;
        } fatal;
        struct {
            uint64_t step;
            uint32_t halt;
        } halted;
        struct {
            uint64_t step;
            int64_t stepping_ns; /* since it began its first step of the epoch */
            uint8_t drifted;     /* some rank has found that a repeated step took another course */
        } done;
        struct {
            int32_t occasion, news;
        } callback;
        int32_t trouble;
        int64_t timeout_ns;
        uint64_t step;
        int32_t peer, status;
        struct {
            int32_t status, is_past_mpi;
        } goodbye;
    };
};

struct keel_message {
    struct keel_header header;
    void *payload; /* once received: allocated, and followed by a NUL that `size` leaves out */
    size_t size;
    int fd; /* or -1. Only beside a payload of up to 32 KiB. */
};

/* A message of this type with everything else empty. */
struct keel_message keel_message_of(enum keel_message_type type, uint32_t epoch);

int keel_message_send(int socket, const struct keel_message *message, struct keel_error *err);

/* Returns KEEL_PENDING if a non-blocking socket has nothing, and KEEL_EENDED once the peer has closed.
 * On success, free the message with keel_message_clear. */
int keel_message_receive(int socket, struct keel_message *message, struct keel_error *err);
void keel_message_clear(struct keel_message *message);

const char *keel_fault_kind_name(enum keel_fault_kind kind);
