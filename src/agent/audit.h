/* Watching the collectives that another library carries, by the ranks' ledgers.
 *
 * The controller compares the ledgers a few times a second. A rank's end is held back for one more
 * comparison: its last call may have been the wrong one, or it may have failed for another rank's fault. */
#pragma once

#include "watch/accounts.h"

struct keel_agent;
struct keel_packet;
struct keel_process;
struct event;

struct keel_audit {
    struct event *timer;
    bool in_use; /* some rank is known to have kept a ledger */
    bool busy, hurried;
    uint32_t told_in; /* the last epoch in which a mismatch was */
    /* The audit in progress: how the ranks stood when it began, and the search for a first difference. */
    struct keel_standing *ranks;
    int world;
    struct keel_accounts accounts;
    struct keel_accounts differing; /* one group's, at `high` */
    uint64_t low, high;
    uint32_t epoch;
};

void keel_audit_start(struct keel_agent *agent);
void keel_audit_stop(struct keel_agent *agent);

/* sight.c */
bool keel_any_ledger_is_known(const struct keel_agent *agent);

/* Whether the program is known to Keel by its ledgers alone. It has no step by which a recovery would end. */
bool keel_is_unmodified(const struct keel_agent *agent);

/* inquest.c */

/* Report the end of a process, now or after an audit. */
void keel_inquest_report(struct keel_agent *agent, struct keel_process *process);
void keel_report_exit(struct keel_agent *agent, int rank); /* with status 0 */
void keel_inquest_on_packet(struct keel_agent *agent, const struct keel_packet *packet);

/* Report the ends that the controller has not answered for in time. */
void keel_inquest_release_overdue(struct keel_agent *agent);

/* On the controller, after an audit that has found no mismatch. Changes the standings. */
void keel_inquest_judge(struct keel_agent *agent, struct keel_standing *ranks, int world,
                        struct keel_accounts accounts);
