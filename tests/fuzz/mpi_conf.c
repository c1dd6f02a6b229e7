/* mpi.conf: as the site's file, as a named one, and as the values that another node has made of its own.
 * The input begins with the file. Its other parts can be included, and "job" is those values. */
#include <stdlib.h>
#include <string.h>

#include "harness/configuring.h"

static void on_warning(void *context, const char *text)
{
    (void)context;
    CHECK(*text);
}

static const struct keel_mpi_listener listener = {on_warning, NULL};

/* What one node has accepted, a node without a file must accept too, and end up with the same. */
static void check_follower(const struct keel_config *leader, struct keel_config *follower)
{
    struct keel_mpi_values job;
    CHECK(keel_mpi_resolve(leader, leader->mpi_layers->file, &job, NULL) == KEEL_OK);
    CHECK(keel_config_follow_mpi(follower, job, 1, listener, NULL) == KEEL_OK);
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++) {
        char one[32], other[32];
        CHECK(!setting->mpi_key || strcmp(keel_mpi_spelling(leader, setting, one),
                                          keel_mpi_spelling(follower, setting, other)) == 0);
    }
    free(job.data);
}

static bool follow(struct keel_config *config, const struct part *part)
{
    struct keel_mpi_values job = {exact_copy(part->text, part->size), part->size};
    int rc = keel_config_follow_mpi(config, job, 1, listener, NULL);
    check_values(config);
    free(job.data);
    return rc == KEEL_OK;
}

static bool load(struct keel_config *config)
{
    struct keel_error err = {0};
    int rc = keel_config_load_defaults(config, &err);
    if (rc == KEEL_OK)
        rc = keel_config_read_mpi(config, &err);
    CHECK(rc == KEEL_OK || (rc == KEEL_EINVAL && *err.text));
    return rc == KEEL_OK;
}

bool fuzz(struct input *input)
{
    static struct keel_config follower;
    struct keel_config config;
    struct keel_mpi_values again = {0};
    const struct part *job = part_named(input, "job");
    if (!follower.origins) {
        CHECK(keel_config_load_defaults(&follower, NULL) == KEEL_OK);
        CHECK((follower.mpi_layers = calloc(1, sizeof *follower.mpi_layers)));
    }
    free(input->parts->name);
    CHECK((input->parts->name = strdup("mpi.conf")));
    world_enter(input, (char *[]){"SLURM_CONF=slurm.conf", NULL});
    bool forgiven = load(&config);
    bool taken = keel_mpi_file_read(&config, true, listener, &again, NULL) == KEEL_OK;
    world_leave();
    CHECK(forgiven || !taken);
    if (taken)
        CHECK(again.size == config.mpi_layers->file.size &&
              memcmp(again.data, config.mpi_layers->file.data, again.size) == 0);
    if (forgiven) {
        check_values(&config);
        check_follower(&config, &follower);
    }
    taken &= !forgiven || !job || follow(&config, job);
    free(again.data);
    keel_config_free(&config);
    return taken;
}
