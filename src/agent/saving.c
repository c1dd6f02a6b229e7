/* Following the view's rounds, and keeping the ranks off the snapshots that are wanted. */
#include "agent/saver.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memfd.h"
#include "base/text.h"
#include "control/bytes.h"

#define TIME_BETWEEN_SURVEYS KEEL_MS
#define TIME_TO_DISOWN (3 * KEEL_SECOND)
#define LOOKS_AT_A_CHORE 8 /* within the --checkpoint-timeout */

static void wake(evutil_socket_t fd, short what, void *context)
{
    (void)context;
    eventfd_t rings;
    if (what & EV_READ)
        eventfd_read(fd, &rings);
}

int keel_saver_open(struct keel_agent *agent, struct keel_error *err)
{
    struct keel_saver *s = agent->saver = keel_allocate(1, sizeof *s);
    s->lock = -1;
    s->due_step = s->final_step = KEEL_NO_STEP;
    s->due_ns = KEEL_NEVER;
    if ((s->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot set up the event loop: %s", strerror(errno));
    s->timer = evtimer_new(agent->base, wake, NULL);
    s->ringing = event_new(agent->base, s->bell, EV_READ | EV_PERSIST, wake, NULL);
    event_add(s->ringing, NULL);
    return KEEL_OK;
}

/* Others look between events at what this has changed. */
static void look_again(struct keel_agent *agent)
{
    eventfd_write(agent->saver->bell, 1);
}

static void drop_chore(struct keel_saver *s)
{
    if (s->chore)
        keel_chore_drop(s->chore);
    s->chore = NULL;
}

void keel_saver_close(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    if (!s)
        return;
    drop_chore(s);
    keel_making_clear(&s->making);
    if (s->timer) {
        event_free(s->timer);
        event_free(s->ringing);
    }
    keel_close(&s->bell);
    keel_close(&s->lock);
    free(s);
    agent->saver = NULL;
}

static void name_dir(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    const char *given = agent->config->checkpoints.dir;
    keel_saver_make_absolute(s->log_dir, agent->config->log.dir);
    keel_append(s->log_dir, sizeof s->log_dir, "/%s/checkpoints", agent->job_id);
    if (*given)
        keel_saver_make_absolute(s->dir, given);
    else
        memcpy(s->dir, s->log_dir, sizeof s->dir);
    memcpy(s->dir_job, agent->job_id, sizeof s->dir_job);
    keel_close(&s->lock);
    s->lock_tried = false;
    s->seen = (struct keel_saving){0};
}

static uint64_t newest_step(const struct keel_agent *agent)
{
    uint64_t newest = agent->course.resume.generation == KEEL_NO_STEP ? agent->course.first_step
                                                                      : agent->course.resume.generation;
    for (int slot = 0; slot < 2; slot++) {
        uint64_t held = agent->board->pages[0].held[slot];
        newest = held == KEEL_NO_STEP ? newest : KEEL_GREATER(newest, held);
    }
    return newest;
}

/* What falls due while a save is under way is left out: the ranks never wait for the disk. */
static void plan_next(struct keel_agent *agent, bool after_save)
{
    struct keel_saver *s = agent->saver;
    struct keel_interval every = keel_interval_of(agent->config->checkpoints.every);
    uint64_t steps = (uint64_t)every.steps;
    s->due_epoch = agent->course.resumed_epoch;
    s->due_step =
        steps && agent->board && s->due_epoch ? (newest_step(agent) / steps + 1) * steps : KEEL_NO_STEP;
    if (every.ns && s->due_epoch && (after_save || s->due_ns == KEEL_NEVER))
        s->due_ns = keel_now() + every.ns;
}

static void begin_round(struct keel_agent *agent, const struct keel_saving *saving)
{
    struct keel_saver *s = agent->saver;
    if (s->seen.phase != KEEL_SAVING_LOADING) {
        s->loaded.below = UINT64_MAX;
        s->loaded.board = NULL;
    }
    s->seen = *saving;
    s->seen_ns = keel_now();
    s->answered = false;
    if (!s->alone)
        s->retry = saving->retry;
    if (s->wish.why == KEEL_SAVE_DUE || saving->phase == KEEL_SAVING_SURVEY)
        s->wish.why = KEEL_SAVE_NONE;
    if (saving->phase == KEEL_SAVING_IDLE)
        plan_next(agent, true);
    keel_saver_owe(agent, saving->why);
    look_again(agent);
}

static uint64_t step_to_keep_from(const struct keel_agent *agent)
{
    const struct keel_saver *s = agent->saver;
    if (s->alone || s->seen.phase == KEEL_SAVING_SURVEY || s->seen.why >= KEEL_SAVE_RESIZE)
        return 0;
    if (s->seen.phase == KEEL_SAVING_WRITING && !s->answered &&
        (!keel_chore_writes(s->chore, s->seen.chosen) || keel_chore_reads_slots(s->chore)))
        return s->seen.chosen.step;
    return s->seen.phase == KEEL_SAVING_IDLE && !agent->ending ? s->due_step : KEEL_NO_STEP;
}

static void keep_snapshots(struct keel_agent *agent)
{
    uint64_t step = step_to_keep_from(agent);
    if (agent->board && atomic_exchange(&agent->board->keep_from, step) != step)
        keel_board_ring_all(agent->board);
}

static bool same_holding(struct keel_holding a, struct keel_holding b)
{
    for (int slot = 0; slot < 2; slot++)
        if (a.slots[slot].written_in && !keel_holding_has(b, a.slots[slot]))
            return false;
    return true;
}

/* Ranks that disagree disown their last snapshot, and then end by themselves. Those that do not end are not
 * waited for, as their last callbacks and their SIGKILL both come after the save. */
static int64_t time_left_to_disown(const struct keel_agent *agent)
{
    const struct keel_ending *ending = &keel_agent_scene(agent).view->ending;
    bool waits = ending->begun && !ending->signal && agent->processes;
    return waits ? agent->saver->seen_ns + TIME_TO_DISOWN - keel_now() : 0;
}

/* A rank may hang in its snapshot, and its SIGKILL comes after the save. */
static bool awaits_writers(const struct keel_agent *agent)
{
    return keel_ranks_are_writing(agent) &&
           keel_now() - agent->saver->seen_ns < agent->config->checkpoints.timeout_ns;
}

static void answer_survey(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    if (time_left_to_disown(agent) > 0)
        return;
    struct keel_saving_answer answer = {.round = s->seen.round, .unsettled = awaits_writers(agent)};
    answer.own = keel_side_holding(agent, KEEL_OWN_SIDE);
    answer.ward = keel_side_holding(agent, KEEL_WARD_SIDE);
    answer.misses_checkpoint = s->missed_in == s->seen.round;
    if (keel_saver_check(agent, answer.own))
        return;
    if (s->surveyed.round == s->seen.round && answer.unsettled && same_holding(answer.own, s->surveyed.own))
        return;
    s->surveyed = answer;
    keel_saver_answer(agent, answer, NULL);
}

static void wish(struct keel_saver *s, enum keel_save_reason why, uint64_t step)
{
    s->wish.why = why;
    s->wish.step = step;
}

static void report_wish(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    if (keel_now() >= s->due_ns) {
        plan_next(agent, true);
        if (!s->wish.why && keel_cluster_leads(agent->cluster))
            wish(s, KEEL_SAVE_DUE, 0);
    }
    if (keel_agent_scene(agent).view->ending.begun)
        s->wish.why = KEEL_SAVE_NONE;
    if (!s->wish.why || s->wish.round == s->seen.round + 1)
        return;
    s->wish.round = s->seen.round + 1;
    keel_report(
        agent, (struct keel_item){.kind = KEEL_ITEM_WISH, .wish = {s->seen.round, s->wish.why, s->wish.step}},
        NULL, 0);
}

void keel_saver_on_kept(struct keel_agent *agent, uint64_t step)
{
    struct keel_saver *s = agent->saver;
    if (s->seen.phase == KEEL_SAVING_IDLE && !s->wish.why && step >= s->due_step)
        wish(s, KEEL_SAVE_DUE, step);
}

void keel_saver_wish(struct keel_agent *agent)
{
    if (agent->saver->seen.phase != KEEL_SAVING_SURVEY && keel_saver_has_state(agent))
        wish(agent->saver, KEEL_SAVE_ASKED, 0);
}

static bool wants_lock(const struct keel_agent *agent)
{
    const struct keel_saver *s = agent->saver;
    return !s->lock_tried && (*agent->config->checkpoints.dir || s->seen.phase == KEEL_SAVING_WRITING);
}

/* A node that was given its place as the job began to end has never taken it. */
static bool is_empty_handed(const struct keel_agent *agent)
{
    const struct keel_seat *seat = keel_scene_seat(keel_agent_scene(agent), (int)agent->config->node_rank);
    return agent->ending && seat->place != KEEL_NO_PLACE && (!agent->board || agent->moving);
}

static void work_on_round(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    bool holds = agent->board && !agent->retired && !agent->moving;
    enum keel_saving_phase phase = s->seen.phase;
    if (phase == KEEL_SAVING_SURVEY && !s->answered && holds)
        answer_survey(agent);
    else if ((phase == KEEL_SAVING_SURVEY || phase == KEEL_SAVING_WRITING) && !s->answered &&
             is_empty_handed(agent))
        keel_saver_answer(agent, (struct keel_saving_answer){0}, NULL);
    else if (phase == KEEL_SAVING_IDLE)
        report_wish(agent);
    /* A survey may well choose the generation that is being written. */
    bool is_over = s->making.number != s->seen.concluded;
    bool is_wanted =
        !is_over &&
        (phase == KEEL_SAVING_SURVEY ||
         (phase == KEEL_SAVING_WRITING && keel_same_generation(s->making.generation, s->seen.chosen)));
    if (s->chore && keel_chore_writes(s->chore, s->making.generation) && !is_wanted)
        s->chore->progress.cancelled = true;
    if (!s->chore && s->making.shards && (phase == KEEL_SAVING_IDLE || (is_over && s->retry)))
        keel_saver_discard(agent);
    if (s->chore)
        return;
    if (wants_lock(agent))
        keel_saver_lock(agent);
    else if (s->answered)
        return;
    else if (phase == KEEL_SAVING_WRITING && holds)
        keel_saver_write(agent);
    else if (phase == KEEL_SAVING_PUBLISHING &&
             keel_agent_scene(agent).view->controller == agent->config->node_rank)
        keel_saver_publish(agent);
    else if (phase == KEEL_SAVING_LOADING && holds && !agent->ending)
        keel_saver_load(agent);
}

static void attend_chore(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    struct keel_chore *chore = s->chore;
    if (!chore ||
        !keel_chore_is_over(chore, agent->config->checkpoints.timeout_ns, keel_saver_destination(s)))
        return;
    s->chore = NULL;
    s->disk_hangs = chore->stalled;
    if (!chore->progress.cancelled)
        chore->kind->done(agent, chore);
    keel_chore_drop(chore);
}

/* A write that is under way is let finish: the majority may be waiting for it. */
static void go_on_alone(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    agent->released = true;
    if (s->alone || s->concluded || !s->owed || !agent->board || agent->retired || s->chore)
        return;
    s->alone = true;
    keep_snapshots(agent);
    keel_saver_save_alone(agent);
}

static void set_timer(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    int64_t wait_ns = s->due_ns == KEEL_NEVER || s->seen.phase ? KEEL_NEVER : s->due_ns - keel_now();
    if (s->seen.phase == KEEL_SAVING_SURVEY && !s->answered && s->surveyed.round == s->seen.round)
        wait_ns = TIME_BETWEEN_SURVEYS;
    int64_t disowning_ns = s->seen.phase == KEEL_SAVING_SURVEY ? time_left_to_disown(agent) : 0;
    if (disowning_ns > 0)
        wait_ns = disowning_ns;
    if (s->chore)
        wait_ns = KEEL_LESSER(
            wait_ns, KEEL_LESSER(agent->config->checkpoints.timeout_ns / LOOKS_AT_A_CHORE, KEEL_SECOND));
    keel_timer_set(s->timer, wait_ns);
}

/* On one node each answer brings the next round at once. */
void keel_saver_go_on(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    if (!keel_agent_scene(agent).view || agent->rejoining)
        return;
    if (strcmp(s->dir_job, agent->job_id) != 0)
        name_dir(agent);
    do {
        if (keel_agent_scene(agent).view->saving.round != s->seen.round)
            begin_round(agent, &keel_agent_scene(agent).view->saving);
        if (s->due_epoch != agent->course.resumed_epoch && !s->wish.why)
            plan_next(agent, false);
        if (keel_agent_scene(agent).view->ending.begun && s->seen.why < KEEL_SAVE_STOP && !s->alone)
            s->owed = KEEL_SAVE_NONE; /* The job has agreed on an end without a save, or that is over. */
        keep_snapshots(agent);
        attend_chore(agent);
        if (keel_saver_is_forsaken(agent))
            go_on_alone(agent);
        else if (keel_agent_scene(agent).view->saving.round == s->seen.round)
            work_on_round(agent);
    } while (keel_agent_scene(agent).view->saving.round != s->seen.round);
    keep_snapshots(agent);
    set_timer(agent);
}

void keel_saver_abandon(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    const char *why = "it was interrupted";
    drop_chore(s);
    if (s->alone && !s->concluded)
        keel_saver_tell_result(agent, NULL,
                               (struct keel_save_result){.why = s->owed, .outcome = KEEL_SAVE_FAILED}, why);
    else if (s->seen.why)
        keel_saver_answer(agent, (struct keel_saving_answer){.failed = true}, why);
    s->owed = KEEL_SAVE_NONE;
}
