#include "agent/spreading.h"

#include <stdio.h>

#include "agent/internal.h"

void keel_spread_fault(struct keel_agent *agent, const char *message)
{
    char path[PATH_MAX], line[1200];
    if (!agent->config->fault_spreading || !agent->board)
        return;
    keel_board_set_root(agent->board, message);
    snprintf(line, sizeof line, "keel: a fault in the job: %.1100s\n", message);
    for (int rank = 0; rank < agent->size; rank++) {
        snprintf(path, sizeof path, "%s/" KEEL_RANK_LOG, agent->job_dir_path, agent->board->first_rank + rank,
                 agent->ranks[rank].starts - 1);
        keel_output_append(agent->output, path, line);
    }
}
