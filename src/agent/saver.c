/* What the rest of the agent asks of the saver, and what its own files share. */
#include "agent/saver.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Paths go into events and messages, which are read from other working directories. */
void keel_saver_make_absolute(char path[PATH_MAX], const char *given)
{
    char *here = *given == '/' ? NULL : getcwd(NULL, 0);
    size_t length = strlen(given);
    while (length > 1 && given[length - 1] == '/')
        length--;
    snprintf(path, PATH_MAX, "%s%s%.*s", here ? here : "", here ? "/" : "", (int)length, given);
    free(here);
}

const char *keel_saver_destination(const struct keel_saver *saver)
{
    return saver->retry == KEEL_RETRY_ELSEWHERE ? saver->log_dir : saver->dir;
}

enum keel_save_retry keel_saver_retry(const struct keel_agent *agent, int rc)
{
    /* A rank has retracted the chosen snapshot, which is no fault of the directory's. */
    if (rc == KEEL_EPEER)
        return KEEL_RETRY_THERE;
    if (*agent->config->checkpoints.dir)
        return KEEL_RETRY_ELSEWHERE;
    return agent->saver->disk_hangs ? KEEL_RETRY_NONE : KEEL_RETRY_THERE;
}

void keel_saver_start(struct keel_agent *agent, struct keel_chore *chore, const struct keel_chore_kind *kind)
{
    agent->saver->chore = chore;
    agent->saver->chore_round = agent->saver->seen.round;
    keel_chore_start(chore, kind, agent->saver->bell);
}

void keel_saver_answer(struct keel_agent *agent, struct keel_saving_answer answer, const char *text)
{
    answer.round = agent->saver->seen.round;
    agent->saver->answered = !answer.unsettled;
    keel_report(agent, (struct keel_item){.kind = KEEL_ITEM_HAVE, .answer = answer}, text,
                text ? strlen(text) : 0);
}

bool keel_saver_has_state(const struct keel_agent *agent)
{
    const struct keel_view *view = keel_agent_scene(agent).view;
    return view && keel_course_has_snapshots(&view->course);
}

void keel_saver_owe(struct keel_agent *agent, enum keel_save_reason why)
{
    if (why >= KEEL_SAVE_STOP && !agent->saver->owed && keel_saver_has_state(agent))
        agent->saver->owed = why;
}

bool keel_saver_is_forsaken(const struct keel_agent *agent)
{
    return agent->ending && (agent->released || keel_cluster_is_adrift(agent->cluster));
}

bool keel_saver_is_busy(const struct keel_agent *agent)
{
    const struct keel_saver *s = agent->saver;
    const struct keel_view *view = keel_agent_scene(agent).view;
    if (!view || agent->rejoining)
        return false;
    if (keel_saver_is_forsaken(agent))
        return s->owed && !s->concluded && agent->board && !agent->retired;
    return view->saving.why || s->wish.why || (s->chore && !s->chore->progress.cancelled && s->concluded);
}

uint64_t keel_saver_final_step(const struct keel_agent *agent)
{
    return agent->saver->final_step;
}

bool keel_saver_has_saved_alone(const struct keel_agent *agent)
{
    return agent->saver->alone && agent->saver->concluded;
}

bool keel_saver_is_loading(const struct keel_agent *agent)
{
    const struct keel_view *view = keel_agent_scene(agent).view;
    return view && view->saving.phase == KEEL_SAVING_LOADING;
}
