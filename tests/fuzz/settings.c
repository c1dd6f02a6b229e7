/* Flags and variables, with HCCL_DFS_CONFIG and Slurm's lists of nodes.
 * The input begins with one argument a line, and the part "environment" has one NAME=VALUE a line. */
#include <string.h>

#include "harness/configuring.h"

enum { MOST_LINES = 64 };

static int cut_lines(const struct part *part, char *lines[MOST_LINES + 1])
{
    int count = 0;
    for (char *rest = part ? part->text : NULL; rest && *rest && count < MOST_LINES;)
        lines[count++] = strsep(&rest, "\n");
    lines[count] = NULL;
    return count;
}

static void check_meaning(const struct keel_config *config)
{
    struct keel_interval every = keel_interval_of(config->checkpoints.every);
    CHECK(every.steps >= 0 && every.ns >= 0 && !(every.steps && every.ns));
    CHECK(config->node_rank < config->nnodes && config->spare_nodes < config->nnodes);
    CHECK(config->nnodes == 1 || (config->master_port > 0 && config->control_port > 0 &&
                                  config->master_port != config->control_port));
    for (int rank = 0; rank < 2; rank++) {
        CHECK((unsigned)keel_streams_of(config->redirects, rank) <= (KEEL_STDOUT | KEEL_STDERR));
        CHECK((unsigned)keel_streams_of(config->tee, rank) <= (KEEL_STDOUT | KEEL_STDERR));
    }
}

bool fuzz(struct input *input)
{
    char *argv[MOST_LINES + 1], *variables[MOST_LINES + 1];
    struct keel_config config;
    struct keel_error err = {0};
    int rest, argc = cut_lines(input->parts, argv);
    cut_lines(part_named(input, "environment"), variables);
    world_enter(input, variables);
    int rc = keel_config_load(&config, argc, argv, &rest, &err);
    world_leave();
    if (rc != KEEL_OK) {
        CHECK(rc == KEEL_EINVAL && *err.text);
        return false;
    }
    CHECK(rest >= 0 && rest <= argc);
    check_values(&config);
    if (!config.help)
        check_meaning(&config);
    keel_config_free(&config);
    return true;
}
