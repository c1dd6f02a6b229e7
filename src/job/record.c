#include "job/record.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/memfd.h"
#include "job/record_layout.h"
#include "state/area.h"

#define MOST_ENTRIES 16384

struct entry {
    struct entry *next;
    struct keel_record_key key;
    void *data;
    const void *inherited; /* the result in a checkpoint, or NULL */
    bool drifted;          /* it has no data, and running it again gave another result */
};

struct entries {
    struct entry *first, **end;
    struct keel_record_summary summary;
};

struct keel_record {
    pthread_mutex_t lock;
    struct keel_client *client;
    int rank;
    enum keel_prologue mode;
    size_t limit, used;
    _Atomic bool loop_will_come;
    struct entries old, fresh;
    struct entry *expected; /* the next of `old` */
};

static struct entry *append(struct entries *list, const struct keel_record_key *key)
{
    struct entry *entry = calloc(1, sizeof *entry);
    if (!entry)
        return NULL;
    entry->key = *key;
    if (key->kept && !(entry->data = malloc(key->op.size + 1))) {
        free(entry);
        return NULL;
    }
    *(list->first ? list->end : &list->first) = entry;
    list->end = &entry->next;
    list->summary.entries++;
    return entry;
}

static void clear(struct entries *list)
{
    for (struct entry *entry; (entry = list->first); free(entry)) {
        list->first = entry->next;
        free(entry->data);
    }
}

static int read_entries(int fd, struct entries *list, struct keel_error *err)
{
    struct keel_record_summary summary = {0};
    struct stat area;
    size_t offset = sizeof summary;
    if (fstat(fd, &area) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot read the record of the prologue: %s", strerror(errno));
    int rc = area.st_size == 0 ? KEEL_OK : keel_memfd_read(fd, &summary, offset, 0, err);
    list->summary.cut = summary.cut;
    while (rc == KEEL_OK && list->summary.entries < summary.entries) {
        struct keel_record_key key;
        if ((rc = keel_memfd_read(fd, &key, sizeof key, offset, err)) != KEEL_OK)
            break;
        size_t size = key.kept ? key.op.size : 0;
        if (size > (size_t)area.st_size)
            return keel_fail(err, KEEL_EINVAL, "the record of the prologue is damaged");
        struct entry *entry = append(list, &key);
        rc = entry ? keel_memfd_read(fd, entry->data, size, offset + sizeof key, err) : keel_fail_nomem(err);
        offset += sizeof key + size;
    }
    return rc;
}

/* The summary goes last, so that a writer killed half-way leaves an empty record. */
static int write_entries(int fd, const struct entries *list, struct keel_error *err)
{
    size_t offset = sizeof list->summary;
    int rc = keel_memfd_write(fd, &(struct keel_record_summary){0}, offset, 0, err);
    for (const struct entry *entry = list->first; entry && rc == KEEL_OK; entry = entry->next) {
        size_t size = entry->key.kept ? entry->key.op.size : 0;
        if ((rc = keel_memfd_write(fd, &entry->key, sizeof entry->key, offset, err)) == KEEL_OK)
            rc = keel_memfd_write(fd, entry->data, size, offset + sizeof entry->key, err);
        offset += sizeof entry->key + size;
    }
    return rc == KEEL_OK ? keel_memfd_write(fd, &list->summary, sizeof list->summary, 0, err) : rc;
}

int keel_record_open(struct keel_client *client, int rank, enum keel_prologue mode, size_t limit,
                     struct keel_record **record_out, struct keel_error *err)
{
    struct keel_record *record = malloc(sizeof *record);
    if (!record)
        return keel_fail_nomem(err);
    *record = (struct keel_record){.client = client, .rank = rank, .mode = mode, .limit = limit};
    pthread_mutex_init(&record->lock, NULL);
    int fd = -1, rc = keel_area_open(client, rank, KEEL_AREA_RECORD, &fd, err);
    if (rc == KEEL_OK)
        rc = read_entries(fd, &record->old, err);
    keel_close(&fd);
    record->expected = record->old.first;
    if (rc == KEEL_OK)
        *record_out = record;
    else
        keel_record_close(record);
    return rc;
}

void keel_record_close(struct keel_record *record)
{
    if (!record)
        return;
    clear(&record->old);
    clear(&record->fresh);
    pthread_mutex_destroy(&record->lock);
    free(record);
}

static void keep_result(void *context, void *out)
{
    struct entry *entry = context;
    if (entry->inherited)
        memcpy(out, entry->inherited, entry->key.op.size);
    if (entry->key.kept)
        memcpy(entry->data, out, entry->key.op.size);
    entry->key.digest = XXH3_64bits(out, entry->key.op.size);
}

static void give_result(void *context, void *out)
{
    struct entry *entry = context;
    if (entry->key.kept)
        memcpy(out, entry->data, entry->key.op.size);
    else
        entry->drifted = XXH3_64bits(out, entry->key.op.size) != entry->key.digest;
}

static void hook(struct keel_op *op, struct entry *entry, void (*on_success)(void *, void *))
{
    if (entry->key.op.size > 0) {
        op->on_success = on_success;
        op->context = entry;
    }
}

/* A program may have changed since its checkpoint. From the first call that differs, its own results hold. */
static const void *inherit(struct keel_record *record, const struct keel_record_key *key)
{
    const struct entry *old = record->expected;
    bool alike = old && memcmp(&old->key.op, &key->op, sizeof key->op) == 0;
    record->expected = alike ? old->next : NULL;
    return alike ? old->data : NULL;
}

/* A program that may never have a loop must not pay for digests of all that it ever sends.
 * Without memory the call fails: a seed that is not kept, or not inherited, would change a resumed run. */
static int note(struct keel_record *record, struct keel_record_key key, struct keel_op *op,
                struct keel_error *err)
{
    struct keel_record_summary *summary = &record->fresh.summary;
    bool fits = key.op.size <= record->limit - record->used;
    key.kept = fits || key.op.size <= KEEL_SMALL_RESULT;
    summary->cut = summary->cut || summary->entries == MOST_ENTRIES || !(key.kept || record->loop_will_come);
    if (summary->cut)
        return KEEL_OK;
    struct entry *entry = append(&record->fresh, &key);
    if (!entry && key.op.size > KEEL_SMALL_RESULT) {
        fits = false;
        key.kept = false;
        entry = append(&record->fresh, &key);
    }
    if (!entry)
        return keel_fail_nomem(err);
    record->used += fits ? key.op.size : 0;
    if (record->mode == KEEL_PROLOGUE_INHERIT)
        entry->inherited = inherit(record, &key);
    hook(op, entry, keep_result);
    return KEEL_OK;
}

void keel_record_expect_loop(struct keel_record *record)
{
    if (record)
        record->loop_will_come = true;
}

static int fail_differs(const struct keel_call *now, const struct entry *then, struct keel_error *err)
{
    char now_text[160] = "nothing more", then_text[160] = "nothing more";
    if (now)
        keel_call_describe(*now, now_text, sizeof now_text);
    if (then)
        keel_call_describe(then->key.op.call, then_text, sizeof then_text);
    return keel_fail(err, KEEL_EMISMATCH, "before the loop it calls %s, where it first called %s%s", now_text,
                     then_text, strcmp(now_text, then_text) == 0 ? " with other ranks" : "");
}

static int recall(struct keel_record *record, const struct keel_record_key *key, struct keel_op *op,
                  struct keel_error *err)
{
    struct entry *entry = record->expected;
    if (!entry && record->old.summary.cut)
        return KEEL_OK;
    if (!entry || memcmp(&entry->key.op, &key->op, sizeof key->op) != 0)
        return fail_differs(&key->op.call, entry, err);
    record->expected = entry->next;
    hook(op, entry, give_result);
    if (record->mode == KEEL_PROLOGUE_CONFIRM)
        return KEEL_OK;
    if (op->on_success)
        op->on_success(op->context, op->out);
    return KEEL_DONE;
}

int keel_record_intercept(struct keel_record *record, const struct keel_group *group, struct keel_op *op,
                          struct keel_error *err)
{
    struct keel_record_key key = {
        .op = {keel_group_mark(group), keel_op_call(group, op), op->peer, keel_op_result_size(group, op)}};
    int rc = KEEL_OK;
    pthread_mutex_lock(&record->lock);
    if (keel_prologue_records(record->mode))
        rc = note(record, key, op, err);
    else
        rc = recall(record, &key, op, err);
    pthread_mutex_unlock(&record->lock);
    return rc;
}

/* The two prologues differ, so their operations cannot be paired off. A result has drifted if the new
 * prologue has operations like the one that gave it, and none of them gave it again. */
static bool has_drifted(const struct entry *old, const struct entries *fresh)
{
    bool repeated = false;
    for (const struct entry *entry = fresh->first; entry; entry = entry->next) {
        if (memcmp(&entry->key.op, &old->key.op, sizeof old->key.op) != 0)
            continue;
        if (entry->key.digest == old->key.digest)
            return false;
        repeated = true;
    }
    return repeated;
}

static bool is_whole(const struct entries *list)
{
    for (const struct entry *entry = list->first; entry; entry = entry->next)
        if (!entry->key.kept)
            return false;
    return !list->summary.cut;
}

static int store(struct keel_record *record, bool optional, struct keel_error *err)
{
    size_t size = sizeof(struct keel_record_summary);
    for (const struct entry *entry = record->fresh.first; entry; entry = entry->next)
        size += sizeof entry->key + (entry->key.kept ? entry->key.op.size : 0);
    int fd = -1,
        rc = keel_area_reserve(record->client, record->rank, KEEL_AREA_RECORD, size, optional, &fd, err);
    if (rc == KEEL_OK)
        rc = write_entries(fd, &record->fresh, err);
    keel_close(&fd);
    return rc;
}

/* A job without room for its large results can still run, and recover by starting all ranks again. */
static int store_what_fits(struct keel_record *record, struct keel_error *err)
{
    if (store(record, true, NULL) == KEEL_OK)
        return KEEL_OK;
    for (struct entry *entry = record->fresh.first; entry; entry = entry->next)
        entry->key.kept = entry->key.op.size <= KEEL_SMALL_RESULT;
    return store(record, false, err);
}

int keel_record_seal(struct keel_record *record, struct keel_record_verdict *verdict, struct keel_error *err)
{
    if (!keel_prologue_records(record->mode)) {
        /* What came after a cut cannot be compared, so it cannot be vouched for. */
        *verdict = (struct keel_record_verdict){is_whole(&record->old), record->old.summary.cut};
        for (const struct entry *old = record->old.first; old; old = old->next)
            verdict->drifted |= old->drifted;
        return record->expected ? fail_differs(NULL, record->expected, err) : KEEL_OK;
    }
    bool drifted = false;
    for (const struct entry *old = record->old.first; old && !drifted; old = old->next)
        drifted = has_drifted(old, &record->fresh);
    int rc = store_what_fits(record, err);
    *verdict = (struct keel_record_verdict){.whole = is_whole(&record->fresh), .drifted = drifted};
    return rc;
}
