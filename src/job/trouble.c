/* Errors that a rank lives through: those that it reports, and a SIGBUS in protected memory.
 * Either ends the epoch, after which all ranks go back to the snapshot. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "job/binding.h"
#include "job/job.h"

static struct keel_job *_Atomic guarded;
static struct sigaction displaced;

/* Safe in a signal handler. No step can be finished, and no snapshot counts, once the epoch is over. */
void keel_job_trouble(struct keel_job *job, enum keel_fault_kind kind, const char *text)
{
    struct keel_message notice = keel_message_of(KEEL_MSG_TROUBLE, job->epoch);
    notice.header.trouble = kind;
    notice.payload = (void *)text;
    notice.size = strlen(text);
    if (!atomic_exchange(&job->loop.troubled, true))
        keel_client_tell(job->client, &notice);
    while (job->board->epoch == notice.header.epoch && !keel_client_lost(job->client))
        poll(NULL, 0, 1);
}

int keel_report_error(struct keel_job *job, enum keel_trouble trouble, const char *text,
                      struct keel_error *err)
{
    if (!job || (trouble != KEEL_MEMORY_ERROR && trouble != KEEL_LINK_ERROR))
        return keel_fail(err, KEEL_EINVAL, "keel_report_error needs a job, and a memory or link error");
    if (job->loop.state != KEEL_LOOP_IN_STEP)
        return keel_fail(err, KEEL_EINVAL, "an error can only be reported inside a step");
    if (!job->client)
        return keel_fail(err, KEEL_EINVAL, "without `keel run` there is no snapshot to go back to");
    keel_job_trouble(job, trouble == KEEL_LINK_ERROR ? KEEL_FAULT_LINK : KEEL_FAULT_MEMORY, text ? text : "");
    return keel_job_result(job, keel_board_fail(job->board, err), err);
}

void keel_binding_report_stuck(struct keel_job *job, const char *text)
{
    if (job->client)
        keel_job_trouble(job, KEEL_FAULT_STUCK, text);
}

static const struct keel_region *region_at(const struct keel_regions *regions, uintptr_t address)
{
    for (const struct keel_region *region = regions->items; region < regions->items + regions->count;
         region++)
        if (address - (uintptr_t)region->data < region->size)
            return region;
    return NULL;
}

static bool is_all_protected(const struct keel_regions *regions, uintptr_t start, size_t size)
{
    uintptr_t at = start;
    for (const struct keel_region *region; at < start + size && (region = region_at(regions, at));)
        at = (uintptr_t)region->data + region->size;
    return at >= start + size;
}

/* A page that also holds anything else cannot be repaired: the snapshot does not have those bytes. */
static bool replace_page(struct keel_job *job, const siginfo_t *info)
{
    bool is_poison = info->si_code == BUS_MCEERR_AR || info->si_code == BUS_MCEERR_AO;
    size_t size = KEEL_GREATER(is_poison ? (size_t)1 << info->si_addr_lsb : 0, (size_t)getpagesize());
    char *page = (char *)info->si_addr - ((uintptr_t)info->si_addr & (size - 1)), text[300] = "SIGBUS in \"";
    if (info->si_code <= 0 || job->pid != getpid() || job->loop.state == KEEL_LOOP_AFTER ||
        job->loop.generation == KEEL_NO_STEP || job->regions_in_flux ||
        !is_all_protected(&job->regions, (uintptr_t)page, size))
        return false;
    strncat(text, region_at(&job->regions, (uintptr_t)page)->name, 200);
    strncat(text, "\"; the page is mapped anew", 40);
    /* First, or another thread could finish the step with the zeros. */
    keel_job_trouble(job, KEEL_FAULT_MEMORY, text);
    return mmap(page, size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
           MAP_FAILED;
}

static void pass_on(int signal, siginfo_t *info, void *context)
{
    if (displaced.sa_flags & SA_SIGINFO) {
        displaced.sa_sigaction(signal, info, context);
    } else if (displaced.sa_handler != SIG_DFL && displaced.sa_handler != SIG_IGN) {
        displaced.sa_handler(signal);
    } else {
        sigaction(signal, &displaced, NULL);
        raise(signal);
    }
}

static void on_bus_error(int signal, siginfo_t *info, void *context)
{
    int saved_errno = errno;
    struct keel_job *job = guarded;
    if (!job || !replace_page(job, info))
        pass_on(signal, info, context);
    errno = saved_errno;
}

void keel_job_guard(struct keel_job *job)
{
    struct sigaction action = {.sa_sigaction = on_bus_error,
                               .sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK};
    if (job->client && !guarded) {
        guarded = job;
        sigaction(SIGBUS, &action, &displaced);
    }
}

/* A handler that came later may pass signals on to this one, and is left in place. */
void keel_job_unguard(struct keel_job *job)
{
    struct sigaction current;
    if (guarded != job)
        return;
    if (sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction == on_bus_error)
        sigaction(SIGBUS, &displaced, NULL);
    guarded = NULL;
}

/* Bad pages come in runs, and a system call that fills one fails instead of raising the signal. */
void keel_job_find_bad_pages(struct keel_job *job)
{
    size_t page = (size_t)getpagesize();
    for (size_t i = 0; job->loop.troubled && i < job->regions.count; i++)
        for (size_t at = 0; at < job->regions.items[i].size; at += page)
            (void)((const volatile char *)job->regions.items[i].data)[at];
}
