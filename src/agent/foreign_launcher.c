/* What changes because the ranks belong to another launcher: how they are signalled, and who is to blame. */
#include "agent/adoption.h"

#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

void keel_foundling_signal(const struct keel_foundling *foundling, int signal)
{
    if (foundling->itself.fd >= 0)
        syscall(SYS_pidfd_send_signal, foundling->itself.fd, signal, NULL, 0);
}

/* Not to its process group, which may be the launcher's. */
void keel_adoption_signal(struct keel_agent *agent, const struct keel_process *process, int signal)
{
    const struct keel_foundling *foundling = &agent->adoption->ranks[process->rank];
    if (foundling->id == process->id && !foundling->parting)
        keel_foundling_signal(foundling, signal);
}

void keel_adoption_on_fault(struct keel_agent *agent, const char *message)
{
    struct keel_adoption *adoption = agent->adoption;
    adoption->fault_id = agent->last_process_id;
    adoption->fault_epoch = agent->course.epoch;
    snprintf(adoption->fault, sizeof adoption->fault, "%s", message);
}

/* A local rank, other than this one, that has no process and has not finished; or -1. */
static int find_vacancy(const struct keel_agent *agent, int rank)
{
    for (int other = 0; other < agent->size; other++)
        if (other != rank && agent->ranks[other].need != KEEL_RANK_SERVED)
            return other;
    return -1;
}

/* After a fault a launcher ends all ranks, as it does when one fails before it has even joined. */
void keel_adoption_amend(struct keel_agent *agent, int rank, int signal, struct keel_item *report,
                         json_t *note)
{
    struct keel_adoption *adoption = agent->adoption;
    const struct keel_foundling *foundling = &adoption->ranks[rank];
    const char *message = json_string_value(json_object_get(json_object_get(note, "fault"), "message"));
    bool follows =
        foundling->id <= adoption->fault_id && agent->course.resumed_epoch <= adoption->fault_epoch;
    int vacancy = signal == SIGTERM ? find_vacancy(agent, rank) : -1;
    char verdict[200];
    snprintf(verdict, sizeof verdict,
             "the job ends: rank %d failed, and its launcher does not start it again",
             agent->board->first_rank + rank);
    if (follows || vacancy >= 0) {
        keel_log(KEEL_INFO, "not to blame: %s", message ? message : "");
        json_object_del(note, "fault");
        report->event.step = KEEL_NO_STEP;
        report->event.from_outside = true;
        if (follows)
            return;
        snprintf(verdict, sizeof verdict, "the job ends: its ranks got SIGTERM before rank %d had joined",
                 agent->board->first_rank + vacancy);
    } else {
        keel_adoption_on_fault(agent, message ? message : "");
        adoption->crashed = !report->event.from_outside;
    }
    if (foundling->restarted == KEEL_BY_NOBODY && !keel_agent_course(agent)->custody.kept) {
        enum keel_save_reason why = report->event.from_outside ? KEEL_SAVE_STOP : KEEL_SAVE_CRASH;
        *report = (struct keel_item){
            .kind = KEEL_ITEM_END, .end = {KEEL_EXIT_FAILED, SIGTERM, keel_agent_reason_to_save(agent, why)}};
        json_object_set_new(note, "verdict", json_string(verdict));
    }
}

void keel_adoption_fail_ranks(struct keel_agent *agent)
{
    const struct keel_adoption *adoption = agent->adoption;
    bool open = *adoption->fault && agent->course.resumed_epoch <= adoption->fault_epoch;
    if (!agent->board)
        return;
    snprintf(agent->board->last_words, sizeof agent->board->last_words, "%.500s",
             open ? adoption->fault : agent->verdict);
    keel_board_end(agent->board);
}
