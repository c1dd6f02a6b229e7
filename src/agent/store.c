#include "agent/store.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "control/bytes.h"

/* A JSON object serves as the hash table: unchecked, its keys and strings may hold any bytes. */
struct keel_store {
    json_t *values;
};

struct bytes {
    const char *data;
    size_t size;
};

struct keel_store *keel_store_create(void)
{
    struct keel_store *store = malloc(sizeof *store);
    if (store && !(store->values = json_object())) {
        free(store);
        return NULL;
    }
    return store;
}

void keel_store_destroy(struct keel_store *store)
{
    if (store)
        json_decref(store->values);
    free(store);
}

void keel_store_clear(struct keel_store *store)
{
    json_object_clear(store->values);
}

/* `data` is NULL if the key has no value, and otherwise followed by a NUL. */
static struct bytes get(const struct keel_store *store, const char *key)
{
    json_t *value = json_object_get(store->values, key);
    return (struct bytes){json_string_value(value), json_string_length(value)};
}

static int set(struct keel_store *store, const char *key, struct bytes value, struct keel_error *err)
{
    json_t *string = json_stringn_nocheck(value.data, value.size);
    return json_object_set_new_nocheck(store->values, key, string) == 0 ? KEEL_OK : keel_fail_nomem(err);
}

/* Each key with its NUL, the size of its value, and the value. */
struct keel_blob *keel_store_pack(const struct keel_store *store)
{
    struct keel_bytes packed = {0};
    for (void *at = json_object_iter(store->values); at; at = json_object_iter_next(store->values, at)) {
        const char *key = json_object_iter_key(at);
        struct bytes value = get(store, key);
        keel_bytes_append(&packed, key, strlen(key) + 1);
        keel_bytes_append(&packed, &value.size, sizeof value.size);
        keel_bytes_append(&packed, value.data, value.size);
    }
    struct keel_blob *blob = keel_blob_of(packed.data, packed.size);
    keel_bytes_free(&packed);
    return blob;
}

int keel_store_unpack(struct keel_store *store, const struct keel_blob *blob, struct keel_error *err)
{
    int rc = KEEL_OK;
    keel_store_clear(store);
    for (size_t at = 0; blob && at < blob->size && rc == KEEL_OK;) {
        const char *key = blob->data + at;
        struct bytes value = {.size = SIZE_MAX};
        at += strnlen(key, blob->size - at) + 1 + sizeof value.size;
        if (at <= blob->size)
            memcpy(&value.size, blob->data + at - sizeof value.size, sizeof value.size);
        if (at > blob->size || value.size > blob->size - at)
            return keel_fail(err, KEEL_EINVAL, "the controller sent a malformed store");
        value.data = blob->data + at;
        at += value.size;
        rc = set(store, key, value, err);
    }
    return rc;
}

static int add(struct keel_store *store, const char *key, int64_t *number, struct keel_error *err)
{
    struct bytes old = get(store, key);
    char text[24], *end = NULL;
    int64_t start = old.data ? strtoll(old.data, &end, 10) : 0;
    if ((old.data && (end == old.data || end != old.data + old.size)) ||
        __builtin_add_overflow(start, *number, number))
        return keel_fail(err, KEEL_EINVAL, "cannot add to store key %s: no number, or too large a sum", key);
    return set(store, key, (struct bytes){text, (size_t)snprintf(text, sizeof text, "%" PRId64, *number)},
               err);
}

static int append(struct keel_store *store, const char *key, struct bytes more, struct keel_error *err)
{
    struct bytes old = get(store, key);
    char *joined = malloc(old.size + more.size + 1);
    if (!joined)
        return keel_fail_nomem(err);
    memcpy(mempcpy(joined, old.data ? old.data : "", old.size), more.data, more.size);
    int rc = set(store, key, (struct bytes){joined, old.size + more.size}, err);
    free(joined);
    return rc;
}

/* A key without a value matches an empty expectation. */
static int swap(struct keel_store *store, const char *key, struct bytes operand, int64_t expected_size,
                struct keel_error *err)
{
    struct bytes old = get(store, key);
    if (expected_size < 0 || (size_t)expected_size > operand.size)
        return keel_fail(err, KEEL_EINVAL, "malformed store request");
    if (old.size != (size_t)expected_size || (old.data && memcmp(old.data, operand.data, old.size) != 0))
        return KEEL_OK;
    return set(store, key, (struct bytes){operand.data + old.size, operand.size - old.size}, err);
}

static int answer_with_value(const struct keel_store *store, const char *key, struct keel_message *answer)
{
    struct bytes value = get(store, key);
    answer->header.store.number = value.data != NULL;
    answer->payload = (void *)value.data;
    answer->size = value.size;
    return KEEL_OK;
}

int keel_store_serve(struct keel_store *store, const struct keel_message *request,
                     struct keel_message *answer, struct keel_error *err)
{
    const char *key = request->payload;
    size_t key_size = strlen(key) + 1;
    if (key_size > request->size)
        return keel_fail(err, KEEL_EINVAL, "malformed store request");
    struct bytes operand = {key + key_size, request->size - key_size};
    int64_t *number = &answer->header.store.number;
    int rc;
    *number = request->header.store.number;
    switch (request->header.store.op) {
    case KEEL_STORE_SET:
        return set(store, key, operand, err);
    case KEEL_STORE_GET:
        return answer_with_value(store, key, answer);
    case KEEL_STORE_ADD:
        return add(store, key, number, err);
    case KEEL_STORE_APPEND:
        return append(store, key, operand, err);
    case KEEL_STORE_SWAP:
        return (rc = swap(store, key, operand, *number, err)) < 0 ? rc
                                                                  : answer_with_value(store, key, answer);
    case KEEL_STORE_DELETE:
        *number = json_object_del(store->values, key) == 0;
        return KEEL_OK;
    case KEEL_STORE_COUNT:
        *number = (int64_t)json_object_size(store->values);
        return KEEL_OK;
    default:
        return keel_fail(err, KEEL_EINVAL, "unknown store operation %d", request->header.store.op);
    }
}
