/* Giving a rank up, and telling the job so. */
#include "agent/adoption.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

void keel_report_dead(struct keel_agent *agent, int rank, int signal, json_t *note)
{
    const struct keel_page *page = &agent->board->pages[rank];
    struct keel_event event = {.type = KEEL_EV_DIED,
                               .step = page->phase == KEEL_PHASE_RECOVERY ? KEEL_NO_STEP : page->step,
                               .after_loop = page->phase >= KEEL_PHASE_LEAVING,
                               .from_outside = signal == SIGKILL || signal == SIGTERM};
    agent->ranks[rank].need = KEEL_RANK_DEAD;
    keel_hooks_check_health(agent);
    struct keel_item report = keel_item_of(agent, rank, event);
    if (agent->adoption)
        keel_adoption_amend(agent, rank, signal, &report, note);
    keel_report_with(agent, report, note);
}

/* `who` and `how` go between the rank's name and where it was. */
void keel_report_failure(struct keel_agent *agent, int rank, int signal, const char *who, const char *how)
{
    char message[500], where[200];
    keel_page_describe(&agent->board->pages[rank], where, sizeof where);
    snprintf(message, sizeof message, "rank %d %son %s %s%s%s", agent->board->first_rank + rank, who,
             agent->host, how, *where ? " " : "", where);
    keel_report_dead(
        agent, rank, signal,
        keel_note_of_fault(agent, signal ? KEEL_FAULT_KILLED : KEEL_FAULT_EXITED, rank, message));
}

void keel_report_dismissal(struct keel_agent *agent, int rank, json_t *fault)
{
    keel_process_retire(agent, agent->ranks[rank].process);
    if (agent->ending)
        keel_report_note(agent, json_pack("{s:o}", "fault", fault));
    else
        keel_report_dead(agent, rank, 0, json_pack("{s:o}", "fault", fault));
}

void keel_report_trouble(struct keel_agent *agent, int rank, enum keel_fault_kind kind, const char *text)
{
    char message[900], where[200];
    keel_page_describe(&agent->board->pages[rank], where, sizeof where);
    if (kind == KEEL_FAULT_STUCK) {
        snprintf(message, sizeof message, "rank %d on %s is stuck %s: %.500s",
                 agent->board->first_rank + rank, agent->host, where, text);
        keel_report_dismissal(
            agent, rank, keel_fault_of(agent, kind, &(int){agent->board->first_rank + rank}, 1, message));
        return;
    }
    kind = kind == KEEL_FAULT_LINK ? kind : KEEL_FAULT_MEMORY;
    snprintf(message, sizeof message, "rank %d on %s has a %s error %s%s%.500s",
             agent->board->first_rank + rank, agent->host, keel_fault_kind_name(kind), where,
             *text ? ": " : "", text);
    keel_report_with(agent, keel_item_of(agent, rank, (struct keel_event){.type = KEEL_EV_TROUBLE}),
                     keel_note_of_fault(agent, kind, rank, message));
}
