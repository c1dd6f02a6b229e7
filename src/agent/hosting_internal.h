#pragma once

#include "agent/hosting.h"
#include "agent/internal.h"
#include "pmi/channel.h"

#define KEEL_LONGEST_MPI_FOLDER 1024

/* A server that has not been reaped. */
struct keel_hosted_server {
    struct keel_hosted_server *next;
    pid_t pid;
    bool was_stopped;
    uint32_t start;
    char folder[KEEL_LONGEST_MPI_FOLDER];
};

/* What belongs to one start of all ranks. */
struct keel_door {
    uint32_t start; /* 0 while there is none */
    uint64_t member;
    int listener, port;
    struct event *knocking;
    char namespace[96], folder[KEEL_LONGEST_MPI_FOLDER];
    char name[96]; /* of this node, and of no other */
    int first_id;
    bool shares_host, all_on_loopback, crowded;

    struct bufferevent *channel; /* NULL until the server starts */
    struct keel_pmi_limits limits;
    bool in_use;
    bool condemned;       /* its culprits have been reported dead */
    uint32_t troubled_in; /* the last epoch with a fault that others found */
};

struct keel_hosting {
    struct keel_door door;
    struct keel_hosted_server *servers;
    json_t *blame; /* the last note that named culprits, or NULL */
    struct event *grace;
    char *spare_env; /* the PMIxEnv with which the warm spare started */
};

/* hosting_job.c */
int keel_hosting_describe_start(struct keel_agent *agent, struct keel_error *err);
json_t *keel_hosting_describe_job(const struct keel_agent *agent);
void keel_hosting_drop_inherited(void);

/* hosting_faults.c */

/* Does nothing while there is no server. */
void keel_hosting_tell(struct keel_agent *agent, struct keel_pmi_message message);

void keel_hosting_on_finding(struct keel_agent *agent, const struct keel_pmi_message *message);
void keel_hosting_on_grace(evutil_socket_t fd, short what, void *agent);
void keel_hosting_fail(struct keel_agent *agent, const char *why);

/* Tell a new server what has happened before it. */
void keel_hosting_catch_up(struct keel_agent *agent);
