#include <stdlib.h>

#include "agent/agent.h"
#include "base/settings_table.h"
#include "cli/cli.h"

static int print_help(void)
{
    puts("Usage: keel run [FLAGS] [--] COMMAND [ARGUMENTS]\n"
         "Start COMMAND once for each rank, watch the ranks, and recover from their faults.\n"
         "COMMAND is a program or a Python script. Flags end at the first word that is not one.\n\n"
         "Most jobs need few flags: `keel run -n 4 --checkpoint-dir saved train.py` starts 4 ranks, saves\n"
         "them on SIGTERM, and resumes when it is run again. Several machines also need --nnodes,\n"
         "--node-rank and --master-addr, except under srun.\n\n"
         "Exits with 0 if the job finished, 1 if it failed, 2 for bad usage, and 75 if it is saved and\n"
         "worth starting again.\n");
    keel_settings_print_help(stdout);
    return keel_cli_finish_output();
}

int keel_cli_run(int argc, char **argv)
{
    struct keel_config config;
    struct keel_error err;
    char *failed_logs = NULL;
    int rest, status;
    if (keel_config_load(&config, argc, argv, &rest, &err) != KEEL_OK)
        return keel_cli_fail(err.code == KEEL_ENOMEM ? KEEL_CLI_FAILED : KEEL_CLI_BAD_USAGE, "%s", err.text);
    if (config.help)
        status = print_help();
    else if (rest == argc)
        status =
            keel_cli_fail(KEEL_CLI_BAD_USAGE, "no command to run; name one, as in `keel run -n 4 train.py`");
    else
        status = keel_agent_run(&config, argv + rest, &failed_logs);
    if (failed_logs)
        keel_cli_explain_failure(failed_logs);
    free(failed_logs);
    keel_config_free(&config);
    return status;
}
