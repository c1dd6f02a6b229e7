/* The key-value store behind PyTorch's rendezvous. It lives here because it must outlive rank 0. */
#pragma once

#include "control/view.h"
#include "wire/message.h"

struct keel_store;

struct keel_store *keel_store_create(void);
void keel_store_destroy(struct keel_store *store);
void keel_store_clear(struct keel_store *store);

/* All keys and values, for a node that joins late; and back, in place of what the store has. */
struct keel_blob *keel_store_pack(const struct keel_store *store);
int keel_store_unpack(struct keel_store *store, const struct keel_blob *blob, struct keel_error *err);

/* Serve a KEEL_MSG_STORE. The answer's payload stays the store's, and is valid until the next call. */
int keel_store_serve(struct keel_store *store, const struct keel_message *request,
                     struct keel_message *answer, struct keel_error *err);
