/* What the user hears of checkpoints, and the request for a dump. */
#include "agent/saver.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "control/bytes.h"

static json_t *fields_of(const struct keel_saver *s, uint64_t step)
{
    return json_pack("{s:o, s:I}", "path", keel_json_text(s->path), "step", (json_int_t)step);
}

static void answer_callers(struct keel_saver *s, uint64_t step, const char *refusal)
{
    for (size_t i = 0; i < KEEL_COUNT_OF(s->callers) && s->callers[i]; s->callers[i++] = NULL) {
        if (refusal)
            keel_desk_refuse(s->callers[i], "%s", refusal);
        else
            keel_desk_answer(s->callers[i], fields_of(s, step));
    }
}

void keel_saver_refuse_callers(struct keel_agent *agent)
{
    answer_callers(agent->saver, 0, "the job has ended without a checkpoint");
}

static bool is_in(const char *path, const char *dir)
{
    size_t length = strlen(dir);
    return strncmp(path, dir, length) == 0 && path[length] == '/';
}

/* The command that has loaded a checkpoint does so again, where --resume auto may find a newer one. */
static void explain_resuming(struct keel_agent *agent, const struct keel_item *news,
                             struct keel_save_result result)
{
    const struct keel_checkpoint_options *options = &agent->config->checkpoints;
    const struct keel_saver *s = agent->saver;
    bool elsewhere = !result.was_loaded && *options->dir && is_in(s->path, s->log_dir);
    bool in_dir = !result.was_loaded && !elsewhere;
    char changes[1200] = "";
    if (elsewhere)
        keel_append(changes, sizeof changes, " with %s%s", agent->adoption ? "KEEL_RESUME=" : "--resume ",
                    s->path);
    if (in_dir && !*options->dir)
        keel_append(changes, sizeof changes, " with %s%s",
                    agent->adoption ? "KEEL_CHECKPOINT_DIR=" : "--checkpoint-dir ", s->dir);
    if (in_dir && (keel_resumes_never(options->resume) || keel_resume_path(options->resume)))
        keel_append(changes, sizeof changes, " %s %s", *changes ? "and" : "with",
                    agent->adoption ? "KEEL_RESUME=auto" : "--resume auto");
    keel_news_say(agent, news, KEEL_INFO, "to resume at step %" PRIu64 ", run the same command again%s",
                  result.on_disk.step, changes);
}

static void describe(const struct keel_saver *s, struct keel_save_result result, const char *why, char *text,
                     size_t size)
{
    if (result.outcome <= KEEL_SAVE_NEEDLESS) {
        snprintf(text, size, "the state before step %" PRIu64 " is saved in checkpoint %.1000s",
                 result.on_disk.step, s->path);
        return;
    }
    if (result.outcome == KEEL_SAVE_NOTHING)
        snprintf(text, size, "no checkpoint is written, as no snapshot has survived");
    else
        snprintf(text, size, "cannot write a checkpoint: %.1000s", why);
    if (result.on_disk.written_in)
        keel_append(text, size, "; the last one is of step %" PRIu64, result.on_disk.step);
}

/* The job has failed on the very checkpoint that it was given, as with another model. */
static bool is_futile(struct keel_save_result result)
{
    return result.why == KEEL_SAVE_FAILURE && result.outcome == KEEL_SAVE_NEEDLESS && result.was_loaded;
}

void keel_saver_tell_result(struct keel_agent *agent, const struct keel_item *news,
                            struct keel_save_result result, const char *text)
{
    struct keel_saver *s = agent->saver;
    char message[1300];
    bool saved = result.outcome <= KEEL_SAVE_NEEDLESS, last = result.why >= KEEL_SAVE_STOP;
    if (result.retry) {
        keel_news_say(agent, news, KEEL_WARNING,
                      "cannot write a checkpoint: %.800s; trying once more, in %.500s", text,
                      result.retry == KEEL_RETRY_ELSEWHERE ? s->log_dir : s->dir);
        return;
    }
    if (result.outcome == KEEL_SAVE_PUBLISHED)
        snprintf(s->path, sizeof s->path, "%s", text);
    if (saved && last)
        s->final_step = result.on_disk.step;
    if (is_futile(result)) {
        s->concluded = true;
        return;
    }
    describe(s, result, text, message, sizeof message);
    if (result.outcome == KEEL_SAVE_PUBLISHED ||
        (saved && last && !keel_same_generation(s->told, result.on_disk))) {
        s->told = result.on_disk;
        keel_events_write(agent->events, "checkpoint", fields_of(s, result.on_disk.step));
    }
    if (last || result.outcome == KEEL_SAVE_FAILED ||
        (result.why != KEEL_SAVE_DUE && result.outcome != KEEL_SAVE_NEEDLESS))
        keel_news_say(agent, news, saved ? KEEL_INFO : last ? KEEL_ERROR : KEEL_WARNING, "%s", message);
    else
        keel_log(KEEL_INFO, "%s", message);
    if (!last)
        return;
    s->concluded = true;
    answer_callers(s, result.on_disk.step, saved ? NULL : message);
    if (result.on_disk.written_in)
        explain_resuming(agent, news, result);
}

static void tell_loaded(struct keel_agent *agent, const struct keel_item *news)
{
    struct keel_saver *s = agent->saver;
    char message[1300];
    int world = keel_roster_world(keel_agent_scene(agent).roster);
    bool exact = news->loaded.world == world;
    snprintf(s->path, sizeof s->path, "%s",
             agent->board && s->loaded.board == agent->board ? s->loaded.path : keel_item_text(news));
    json_t *fields = fields_of(s, news->loaded.step);
    json_object_set_new(fields, "exact", json_boolean(exact));
    keel_events_write(agent->events, "loaded", fields);
    snprintf(message, sizeof message, "resuming at step %" PRIu64 " from checkpoint %.1000s",
             news->loaded.step, s->path);
    if (!exact)
        keel_append(message, sizeof message,
                    "; it was written by %d ranks and there are %d now, so the resume is inexact",
                    news->loaded.world, world);
    keel_news_say(agent, news, exact ? KEEL_INFO : KEEL_WARNING, "%s", message);
}

void keel_saver_on_news(struct keel_agent *agent, const struct keel_item *news)
{
    if (news->kind == KEEL_ITEM_SAVED && !agent->saver->alone)
        keel_saver_tell_result(agent, news, news->saved, keel_item_text(news));
    else if (news->kind == KEEL_ITEM_LOADED)
        tell_loaded(agent, news);
    for (enum keel_side side = 0; news->kind == KEEL_ITEM_STAND_IN && agent->board && side < KEEL_SIDES;
         side++)
        if (keel_side_place(agent, side) == news->stand_in.place)
            agent->saver->stood_in[side] = news->stand_in.round;
}

struct keel_blob *keel_saver_pack(const struct keel_agent *agent, struct keel_blob *rest)
{
    struct keel_blob *baggage = keel_blob_create(strlen(agent->saver->path) + 1 + rest->size);
    memcpy(stpcpy(baggage->data, agent->saver->path) + 1, rest->data, rest->size);
    keel_blob_drop(rest);
    return baggage;
}

struct keel_blob *keel_saver_unpack(struct keel_agent *agent, const struct keel_blob *baggage)
{
    size_t size = baggage ? strnlen(baggage->data, baggage->size) + 1 : 0;
    if (!baggage || size > baggage->size || size > sizeof agent->saver->path)
        return NULL;
    memcpy(agent->saver->path, baggage->data, size);
    return keel_blob_of(baggage->data + size, baggage->size - size);
}
