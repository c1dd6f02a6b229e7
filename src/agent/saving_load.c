/* Locking the directory, and loading a checkpoint into the ranks' slots. A load is two chores, as only the
 * agent's thread grants memory: one finds and measures a checkpoint, and the next fills the slots. */
#include "agent/saver.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memfd.h"
#include "control/bytes.h"

struct locking {
    struct keel_chore chore;
    char dir[PATH_MAX], job[48];
    int fd;
    uint64_t newest;
};

struct loading {
    struct keel_chore chore;
    char from[PATH_MAX], path[PATH_MAX];
    uint64_t below, serial; /* the second is 0 if there is none */
    size_t listed;
    bool may_be_one; /* `from` is what --resume names */
    struct keel_checkpoint *checkpoint;
    int first_rank, world, count;
    struct part {
        size_t size, record_size;
        void *record;
        int fd;
    } parts[];
};

static void refuse_to_start(struct keel_agent *agent, int status, const char *why)
{
    keel_agent_give_up(agent, "%s", why);
    keel_agent_end(agent, status, SIGKILL);
}

static int lock(struct keel_chore *chore, struct keel_error *err)
{
    struct locking *locking = (struct locking *)chore;
    struct keel_listed *list;
    size_t count;
    if (keel_checkpoint_opens(locking->dir))
        return keel_fail(err, KEEL_EINVAL,
                         "%.800s is one checkpoint: give it to --resume, or its parent to --checkpoint-dir",
                         locking->dir);
    int rc = keel_checkpoints_lock(locking->dir, locking->job, &locking->fd, err);
    if (rc != KEEL_OK || (rc = keel_checkpoints_list(locking->dir, &list, &count, err)) != KEEL_OK)
        return rc;
    locking->newest = count ? list->serial : 0;
    free(list);
    return KEEL_OK;
}

static void clear_locking(struct keel_chore *chore)
{
    keel_close(&((struct locking *)chore)->fd);
}

/* A job that is under way is not ended for this. */
static void on_locked(struct keel_agent *agent, struct keel_chore *chore)
{
    struct locking *locking = (struct locking *)chore;
    if (chore->rc == KEEL_OK) {
        agent->saver->lock = locking->fd;
        agent->saver->older_serial = locking->newest;
        locking->fd = -1;
    } else if (!keel_saver_has_state(agent) && !agent->ending) {
        refuse_to_start(agent, chore->rc == KEEL_ENOMEM ? KEEL_EXIT_FAILED : KEEL_EXIT_USAGE,
                        chore->err.text);
    } else {
        keel_log(KEEL_WARNING, "%s", chore->err.text);
    }
}

void keel_saver_lock(struct keel_agent *agent)
{
    static const struct keel_chore_kind kind = {lock, on_locked, clear_locking};
    struct locking *locking = keel_allocate(1, sizeof *locking);
    memcpy(locking->dir, agent->saver->dir, sizeof locking->dir);
    memcpy(locking->job, agent->job_id, sizeof locking->job);
    locking->fd = -1;
    agent->saver->lock_tried = true;
    keel_saver_start(agent, &locking->chore, &kind);
}

static int choose(struct loading *loading, struct keel_error *err)
{
    struct keel_listed *list;
    if (loading->may_be_one && keel_is_checkpoint(loading->from)) {
        loading->listed = 1;
        loading->serial = loading->below > 1;
        memcpy(loading->path, loading->from, sizeof loading->path);
        return KEEL_OK;
    }
    int rc = keel_checkpoints_list(loading->from, &list, &loading->listed, err);
    if (rc != KEEL_OK)
        return rc;
    for (size_t i = 0; i < loading->listed && !loading->serial; i++)
        if (list[i].serial < loading->below &&
            snprintf(loading->path, PATH_MAX, "%s/%s", loading->from, list[i].name) < PATH_MAX)
            loading->serial = list[i].serial;
    free(list);
    return KEEL_OK;
}

/* Another world's collectives are no answer to this one's. */
static int measure_part(void *context, int number, struct keel_error *err)
{
    struct loading *loading = context;
    struct part *part = &loading->parts[number];
    int rank = loading->first_rank + number;
    int rc = keel_checkpoint_measure(loading->checkpoint, rank, loading->world, &part->size, err);
    loading->chore.progress.bytes++;
    return rc == KEEL_OK && loading->checkpoint->world == loading->world
               ? keel_record_load(loading->path, rank, &part->record, &part->record_size, err)
               : rc;
}

static int find(struct keel_chore *chore, struct keel_error *err)
{
    struct loading *loading = (struct loading *)chore;
    int rc = choose(loading, err);
    if (rc != KEEL_OK || !loading->serial ||
        (rc = keel_checkpoint_open(loading->path, &loading->checkpoint, err)) != KEEL_OK)
        return rc;
    return keel_chore_spread(loading->count, measure_part, loading, err);
}

static int fill_part(void *context, int number, struct keel_error *err)
{
    struct loading *loading = context;
    const struct part *part = &loading->parts[number];
    int rc = keel_memfd_reserve(part->fd, part->size, err);
    return rc == KEEL_OK ? keel_checkpoint_load(loading->checkpoint, loading->first_rank + number,
                                                loading->world, part->fd, &loading->chore.progress, err)
                         : rc;
}

static int fill(struct keel_chore *chore, struct keel_error *err)
{
    return keel_chore_spread(((struct loading *)chore)->count, fill_part, chore, err);
}

static void clear_loading(struct keel_chore *chore)
{
    struct loading *loading = (struct loading *)chore;
    keel_checkpoint_close(loading->checkpoint);
    for (int i = 0; i < loading->count; i++) {
        free(loading->parts[i].record);
        keel_close(&loading->parts[i].fd);
    }
}

static size_t loading_size(const struct keel_agent *agent)
{
    return sizeof(struct loading) + (size_t)agent->size * sizeof(struct part);
}

/* Returns whether the chore has succeeded, and is still of use. */
static bool take_result(struct keel_agent *agent, const struct loading *loading)
{
    const struct keel_chore *chore = &loading->chore;
    char text[sizeof chore->err.text + 600];
    if (agent->saver->chore_round != agent->saver->seen.round || agent->ending || !agent->board)
        return false;
    if (chore->rc == KEEL_EINVAL && loading->serial) {
        agent->saver->loaded.below = loading->serial;
        snprintf(text, sizeof text, "checkpoint %.500s is damaged, and is not used: %s", loading->path,
                 chore->err.text);
        keel_agent_say(agent, KEEL_WARNING, "%s", text);
        keel_report_note(agent, json_pack("{s:o}", "say", keel_json_text(text)));
    } else if (chore->rc != KEEL_OK) {
        snprintf(text, sizeof text, "cannot resume: %s", chore->err.text);
        refuse_to_start(agent, KEEL_EXIT_FAILED, text);
    }
    return chore->rc == KEEL_OK;
}

static int restore_record(struct keel_agent *agent, int rank, const struct part *part, struct keel_error *err)
{
    static const uint64_t empty[2];
    size_t size = part->record ? part->record_size : sizeof empty;
    int fd, rc = keel_memory_area(agent->memory, rank, KEEL_AREA_RECORD, size, &fd, err);
    agent->board->pages[rank].recorded_in = 0;
    return rc == KEEL_OK ? keel_memfd_write(fd, part->record ? part->record : empty, size, 0, err) : rc;
}

static void on_filled(struct keel_agent *agent, struct keel_chore *chore)
{
    const struct loading *loading = (struct loading *)chore;
    struct keel_saver *s = agent->saver;
    struct keel_error err;
    if (!take_result(agent, loading))
        return;
    for (int rank = 0; rank < agent->size; rank++) {
        if (restore_record(agent, rank, &loading->parts[rank], &err) != KEEL_OK) {
            refuse_to_start(agent, KEEL_EXIT_FAILED, err.text);
            return;
        }
    }
    s->loaded.board = agent->board;
    s->loaded.serial = loading->serial;
    s->loaded.step = loading->checkpoint->step;
    s->loaded.world = loading->checkpoint->world;
    memcpy(s->loaded.path, loading->path, sizeof s->loaded.path);
}

static void empty_slots(struct keel_agent *agent)
{
    agent->saver->loaded.board = NULL;
    for (struct keel_page *page = agent->board->pages; page < agent->board->pages + agent->size; page++)
        page->held[0] = page->held[1] = KEEL_NO_STEP;
}

/* Takes over what `found` holds. */
static void begin_filling(struct keel_agent *agent, struct loading *found)
{
    static const struct keel_chore_kind kind = {fill, on_filled, clear_loading};
    struct keel_error err;
    for (int rank = 0, fd; rank < agent->size; rank++) {
        struct part *part = &found->parts[rank];
        int rc = keel_memory_area(agent->memory, rank, KEEL_AREA_SLOT0, part->size, &fd, &err);
        if (rc == KEEL_OK && (part->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0)
            rc = keel_fail(&err, KEEL_ESYS, "cannot resume: cannot open a snapshot: %s", strerror(errno));
        if (rc != KEEL_OK) {
            refuse_to_start(agent, KEEL_EXIT_FAILED, err.text);
            return;
        }
    }
    struct loading *loading = keel_allocate(1, loading_size(agent));
    memcpy((char *)loading + sizeof loading->chore, (char *)found + sizeof found->chore,
           loading_size(agent) - sizeof found->chore);
    found->checkpoint = NULL;
    found->count = 0;
    keel_saver_start(agent, &loading->chore, &kind);
}

/* To begin again at the first step would soon prune what might yet be rescued. */
static void on_found_none(struct keel_agent *agent, const struct loading *loading)
{
    char text[1000];
    const char *asked = keel_resume_path(agent->config->checkpoints.resume);
    if (keel_agent_course(agent)->looped || (!loading->listed && !asked)) {
        keel_saver_answer(agent, (struct keel_saving_answer){0}, NULL);
        return;
    }
    if (loading->listed)
        snprintf(
            text, sizeof text,
            "cannot resume: %.800s has no checkpoint that is whole on every node; --resume never starts anew",
            loading->from);
    else
        snprintf(text, sizeof text, "cannot resume: there is no checkpoint at %.800s, which --resume names",
                 asked);
    refuse_to_start(agent, loading->listed ? KEEL_EXIT_FAILED : KEEL_EXIT_USAGE, text);
}

static void on_found(struct keel_agent *agent, struct keel_chore *chore)
{
    struct loading *loading = (struct loading *)chore;
    if (!take_result(agent, loading))
        return;
    if (loading->serial)
        begin_filling(agent, loading);
    else
        on_found_none(agent, loading);
}

/* NULL for nowhere. What the job has saved itself comes before what it was told to start from. */
static const char *source(const struct keel_agent *agent)
{
    const struct keel_saver *s = agent->saver;
    const char *resume = agent->config->checkpoints.resume;
    if (s->seen.on_disk.written_in && !s->seen.was_loaded)
        return s->dir;
    if (keel_resume_path(resume))
        return resume;
    return keel_resumes_never(resume) ? NULL : s->dir;
}

static void answer_loaded(struct keel_agent *agent)
{
    const struct keel_saver *s = agent->saver;
    for (struct keel_page *page = agent->board->pages; page < agent->board->pages + agent->size; page++) {
        page->written_in[0] = s->seen.chosen.written_in;
        page->held[0] = s->loaded.step;
        page->frontier = KEEL_GREATER(page->frontier, s->loaded.step);
    }
    keel_saver_answer(
        agent,
        (struct keel_saving_answer){.serial = s->loaded.serial, .loaded = {s->loaded.step, s->loaded.world}},
        s->loaded.path);
}

void keel_saver_load(struct keel_agent *agent)
{
    static const struct keel_chore_kind kind = {find, on_found, clear_loading};
    struct keel_saver *s = agent->saver;
    /* The old ranks and the courier may still be writing to the slots. */
    if (agent->processes || agent->courier.refilling)
        return;
    if (s->loaded.board == agent->board && s->loaded.serial < s->seen.ceiling) {
        answer_loaded(agent);
        return;
    }
    empty_slots(agent);
    if (!source(agent)) {
        keel_saver_answer(agent, (struct keel_saving_answer){0}, NULL);
        return;
    }
    struct loading *loading = keel_allocate(1, loading_size(agent));
    keel_saver_make_absolute(loading->from, source(agent));
    loading->may_be_one = source(agent) != s->dir;
    loading->below = KEEL_LESSER(s->loaded.below, s->seen.ceiling);
    loading->first_rank = agent->board->first_rank;
    loading->world = agent->board->world;
    loading->count = agent->size;
    for (int rank = 0; rank < agent->size; rank++)
        loading->parts[rank].fd = -1;
    keel_saver_start(agent, &loading->chore, &kind);
}
