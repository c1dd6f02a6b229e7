/* A rank's connection to its agent. Safe from any thread.
 * A job of one has no agent, and its client is NULL: notices then go nowhere. */
#pragma once

#include "wire/message.h"

struct keel_client;

int keel_client_open(const char *socket_name, struct keel_client **client, struct keel_error *err);
void keel_client_close(struct keel_client *client);

/* Send a request and await the answer. On success, free it with keel_message_clear. */
int keel_client_ask(struct keel_client *client, const struct keel_message *request,
                    struct keel_message *answer, struct keel_error *err);

/* Send a notice. If that fails the connection is lost, which every wait finds out for itself. */
void keel_client_tell(struct keel_client *client, const struct keel_message *notice);

/* Have the agent end the job for a reason that no recovery can cure, and blame these world ranks.
 * For a lack of memory the agent kills the caller, and this waits for that, so that it is said only once. */
void keel_client_fatal(struct keel_client *client, uint32_t epoch, enum keel_fault_kind kind,
                       const int *culprits, int count, const char *text);

/* Whether the agent has died or the connection has broken; and the error that says which. */
bool keel_client_lost(const struct keel_client *client);
int keel_client_fail_lost(const struct keel_client *client, struct keel_error *err);
