#include "agent/chore.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memfd.h"
#include "base/text.h"
#include "base/thread.h"

#define MOST_THREADS 16
#define STACK_SIZE KEEL_MIB

static void let_go(struct keel_chore *chore)
{
    if (--chore->users > 0)
        return;
    if (chore->kind->clear)
        chore->kind->clear(chore);
    keel_close(&chore->bell);
    free(chore);
}

void keel_chore_ring(struct keel_chore *chore)
{
    eventfd_write(chore->bell, 1);
}

static void finish(struct keel_chore *chore, int rc)
{
    chore->work_rc = rc;
    chore->finished = true;
    keel_chore_ring(chore);
    let_go(chore);
}

static void *run(void *context)
{
    struct keel_chore *chore = context;
    finish(chore, chore->kind->work(chore, &chore->work_err));
    return NULL;
}

void keel_chore_start(struct keel_chore *chore, const struct keel_chore_kind *kind, int bell)
{
    pthread_t thread;
    chore->kind = kind;
    chore->bell = fcntl(bell, F_DUPFD_CLOEXEC, 0);
    chore->users = 2;
    chore->seen_ns = keel_now();
    /* Without a bell, the next look at its progress finds it done. */
    if (keel_thread_start_with_stack(&thread, STACK_SIZE, run, chore))
        pthread_detach(thread);
    else
        finish(chore, keel_fail(&chore->work_err, KEEL_ENOMEM, "cannot start a thread: %s", strerror(errno)));
}

bool keel_chore_is_over(struct keel_chore *chore, int64_t patience_ns, const char *dir)
{
    char patience[32];
    uint64_t bytes = chore->progress.bytes;
    if (chore->finished) {
        chore->rc = chore->work_rc;
        chore->err = chore->work_err;
        return true;
    }
    if (bytes != chore->bytes_seen) {
        chore->bytes_seen = bytes;
        chore->seen_ns = keel_now();
    }
    if (keel_now() - chore->seen_ns < patience_ns)
        return false;
    chore->stalled = true;
    chore->rc = keel_fail(&chore->err, KEEL_ESYS,
                          "the disk with %.600s has made no progress for the --checkpoint-timeout of %s", dir,
                          keel_format_duration(patience, patience_ns));
    return true;
}

void keel_chore_drop(struct keel_chore *chore)
{
    chore->progress.cancelled = true;
    let_go(chore);
}

struct spread {
    void *context;
    int (*part)(void *context, int number, struct keel_error *err);
    int count;
    _Atomic int next, rc;
    struct keel_error *err;
};

static void *do_parts(void *context)
{
    struct spread *spread = context;
    struct keel_error err;
    for (int number; spread->rc == KEEL_OK && (number = spread->next++) < spread->count;) {
        int none = KEEL_OK, rc = spread->part(spread->context, number, &err);
        if (rc != KEEL_OK && atomic_compare_exchange_strong(&spread->rc, &none, rc))
            keel_error_copy(spread->err, &err);
    }
    return NULL;
}

int keel_chore_spread(int count, int (*part)(void *context, int number, struct keel_error *err),
                      void *context, struct keel_error *err)
{
    struct spread spread = {.context = context, .part = part, .count = count, .err = err};
    pthread_t threads[MOST_THREADS];
    int helpers = 0;
    while (helpers < KEEL_LESSER(count, MOST_THREADS) - 1 &&
           keel_thread_start_with_stack(&threads[helpers], STACK_SIZE, do_parts, &spread))
        helpers++;
    do_parts(&spread);
    while (helpers > 0)
        pthread_join(threads[--helpers], NULL);
    return spread.rc;
}
