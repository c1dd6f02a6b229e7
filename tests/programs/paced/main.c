/* Steps of 30 ms, until there is a file "enough". Rank R takes twice as long while there is a file "slow-R";
 * with a file "uneven", the ranks take turns at that. */
#include <keel/keel.h>
#include <stdio.h>
#include <unistd.h>

static bool exists(const char *path)
{
    return access(path, F_OK) == 0;
}

int main(void)
{
    struct keel_job *job;
    struct keel_error err;
    uint64_t step, state = 0;
    char slow[32];
    int rc = keel_join(&job, &err);
    if (rc != KEEL_OK)
        return fprintf(stderr, "%s\n", err.text) > 0;
    struct keel_group *world = keel_world(job);
    snprintf(slow, sizeof slow, "slow-%d", keel_rank(world));
    rc = keel_protect(job, "state", &state, sizeof state, KEEL_OWN, &err);
    while (rc >= 0 && (rc = keel_next_step(job, 0, UINT32_MAX, &step, &err)) == KEEL_OK) {
        bool its_turn = exists("uneven") && (int)(step % (uint64_t)keel_size(world)) == keel_rank(world);
        usleep(exists(slow) || its_turn ? 60000 : 30000);
        keel_barrier(world, NULL, &err);
        if (exists("enough"))
            keel_stop(job);
    }
    keel_leave(job);
    return rc < 0 && fprintf(stderr, "%s\n", err.text) > 0;
}
