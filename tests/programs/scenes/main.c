/* scenes SCENE...: short plays about ranks that are late, gone or of two minds. The last rank is the odd one.
 * Each rank ends with "rank R played", or with the error that it got. */
#include <keel/keel.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* An all-reduce this large has more rounds than run at once. */
enum { LARGE = 2500000, PERIOD = 1021, MOST_RANKS = 16 };

static struct keel_job *job;
static struct keel_group *world;
static struct keel_error err;
static int rank, size, last;
static float data[LARGE];

static int check(int rc)
{
    if (rc >= 0)
        return rc;
    printf("rank %d got error %d: %s\n", rank, rc, err.text);
    exit(1);
}

static void expect(bool condition, const char *what)
{
    if (!condition) {
        printf("rank %d: not so: %s\n", rank, what);
        exit(1);
    }
}

static bool next_step(uint64_t steps)
{
    uint64_t step;
    return check(keel_next_step(job, 0, steps, &step, &err)) == KEEL_OK;
}

static struct keel_group *twin_of_world(void)
{
    struct keel_group *group;
    int all[MOST_RANKS];
    for (int i = 0; i < size; i++)
        all[i] = i;
    check(keel_group_create(job, all, size, &group, &err));
    return group;
}

static void sum(size_t count)
{
    for (size_t i = 0; i < count; i++)
        data[i] = (float)(rank + 1) * (float)(1 + i % PERIOD);
    check(keel_allreduce(world, data, data, count, KEEL_FLOAT32, KEEL_SUM, NULL, &err));
    for (size_t i = 0; i < count; i++)
        expect(2 * (int)data[i] == size * (size + 1) * (int)(1 + i % PERIOD), "the sum is right");
}

static void await_file(const char *name)
{
    while (access(name, F_OK) != 0)
        usleep(2000);
}

/* ---- These end well ---- */

static void all_but_all_to_all(void)
{
    for (size_t count = 1; count <= LARGE / MOST_RANKS; count *= LARGE / MOST_RANKS) {
        sum(count);
        check(keel_barrier(world, NULL, &err));
        check(keel_broadcast(world, data, count, KEEL_FLOAT32, last, NULL, &err));
        check(keel_reduce(world, data, data, count, KEEL_FLOAT32, KEEL_MAX, 1, NULL, &err));
        check(keel_reduce_scatter(world, data, data, count, KEEL_FLOAT32, KEEL_MAX, NULL, &err));
        check(keel_allgather(world, data, data, count, KEEL_FLOAT32, NULL, &err));
        check(keel_gather(world, data, data, count, KEEL_FLOAT32, 0, NULL, &err));
        check(keel_scatter(world, data, data, count, KEEL_FLOAT32, last, NULL, &err));
    }
}

static void pause_for_the_test(void)
{
    printf("rank %d pauses\n", rank);
    await_file("go");
}

/* Even and odd ranks use the two groups in opposite orders, and so do the two ends of each message. */
static void tell_apart(struct keel_group *const twins[2])
{
    static const int marks[] = {1, 100};
    struct keel_request *requests[6], **next = requests;
    int sums[2], heard[2];
    for (int turn = 0; turn < 2; turn++) {
        int i = (turn + rank) % 2;
        check(keel_allreduce(twins[i], &marks[i], &sums[i], 1, KEEL_INT32, KEEL_SUM, next++, &err));
        check(keel_send(twins[turn], &marks[turn], 1, KEEL_INT32, (rank + 1) % size, 0, next++, &err));
        check(keel_recv(twins[!turn], &heard[!turn], 1, KEEL_INT32, (rank + last) % size, 0, next++, &err));
    }
    while (next > requests)
        check(keel_wait(*--next, -1, &err));
    expect(sums[0] == size && sums[1] == 100 * size, "twins' sums are told apart");
    expect(heard[0] == 1 && heard[1] == 100, "twins' messages are told apart");
}

static void twins_in_the_loop(void)
{
    while (next_step(3)) {
        struct keel_group *twins[] = {twin_of_world(), twin_of_world()};
        tell_apart(twins);
        keel_group_destroy(twins[0]);
        keel_group_destroy(twins[1]);
    }
}

/* On 6 ranks. XXH3 gives these lists one hash if its seeds are their ordinals: the first group of one list,
 * and the second of the other. Ranks 1 and 3 come first, then those that are in both. */
static void lookalikes(void)
{
    static const int lists[2][4] = {{0, 5, 2, 4}, {3, 5, 1, 4}}, expected[] = {11, 13};
    static const int turns[2][6] = {{2, -1, 2, -1, 1, 1}, {-1, 0, -1, 0, 2, 2}};
    struct keel_group *groups[2] = {NULL};
    struct keel_request *requests[2] = {NULL};
    int sums[2] = {0};
    for (int i = 0; i < 2; i++)
        for (int made = 0; turns[i][rank] >= 0 && made <= i; made++)
            check(keel_group_create(job, lists[i], 4, &groups[i], &err));
    for (int turn = 0; turn < 3; turn++) {
        check(keel_barrier(world, NULL, &err));
        for (int i = 0; i < 2; i++)
            if (turns[i][rank] == turn)
                check(
                    keel_allreduce(groups[i], &rank, &sums[i], 1, KEEL_INT32, KEEL_SUM, &requests[i], &err));
    }
    for (int i = 0; i < 2; i++)
        if (turns[i][rank] >= 0)
            expect(check(keel_wait(requests[i], -1, &err)) == KEEL_OK && sums[i] == expected[i],
                   "a sum is of the group's own members");
}

/* The last rank fails in the first try of step 0. Returns whether this is that try. */
static bool fails_once(bool dies)
{
    if (keel_step_repeated(job))
        return false;
    if (keel_barrier(world, NULL, &err) != KEEL_OK || rank != last)
        return true;
    if (dies)
        raise(SIGKILL);
    keel_report_error(job, KEEL_LINK_ERROR, "as planned", &err);
    return true;
}

/* Survivors keep their twins, or leave them lying and make new ones. */
static void twins_across_a_fault(bool dies, bool kept)
{
    struct keel_group *twins[2] = {NULL};
    while (next_step(1)) {
        for (int i = 0; i < 2; i++)
            if (!twins[i] || !kept)
                twins[i] = twin_of_world();
        if (!fails_once(dies))
            tell_apart(twins);
    }
}

static void twins_after_a_retry(void)
{
    twins_across_a_fault(false, true);
}

static void twins_after_a_death(void)
{
    twins_across_a_fault(true, true);
}

static void new_twins_after_a_death(void)
{
    twins_across_a_fault(true, false);
}

/* One child ends as a program does, and one keeps its copies of the connections. */
static void forks(void)
{
    int status, lifeline[2];
    sum(LARGE);
    expect(pipe(lifeline) == 0, "there is a pipe");
    if (fork() == 0) {
        close(lifeline[1]);
        _exit((int)read(lifeline[0], &status, 1));
    }
    pid_t child = fork();
    if (child == 0) {
        keel_leave(job);
        exit(0);
    }
    expect(waitpid(child, &status, 0) == child && WIFEXITED(status), "the child ends");
    sum(LARGE);
    close(lifeline[1]);
}

static void give_up(struct keel_group *group, struct keel_request *request)
{
    keel_group_destroy(group);
    expect(keel_wait(request, -1, NULL) == KEEL_EINVAL, "a destroyed group's request fails");
}

/* The last rank joins in only after the others have given up. */
static void destroy_early(void)
{
    struct keel_group *group = twin_of_world();
    struct keel_request *request, *receive;
    sum(1);
    if (rank != last) {
        check(keel_allreduce(group, data, data, LARGE, KEEL_FLOAT32, KEEL_SUM, &request, &err));
        check(keel_recv(group, data, 1, KEEL_FLOAT32, last, 0, &receive, &err));
        give_up(group, request);
        give_up(NULL, receive);
    }
    sum(1);
    if (rank == last) {
        check(keel_send(group, data, 1, KEEL_FLOAT32, 0, 0, NULL, &err));
        check(keel_barrier(group, &request, &err));
        give_up(group, request);
    }
    sum(LARGE);
}

/* A body that waits for its receive cannot be called back, so rank 0 loses the net. */
static void destroy_while_sending(void)
{
    struct keel_group *group = twin_of_world();
    struct keel_request *request;
    sum(1);
    if (rank != 0)
        return;
    float *body = calloc(LARGE, sizeof *body);
    check(keel_send(group, body, LARGE, KEEL_FLOAT32, last, 0, &request, &err));
    give_up(group, request);
    free(body);
    expect(keel_barrier(world, NULL, &err) == KEEL_EINVAL && strstr(err.text, "gave up"), "the net is gone");
}

/* The others ask after the last rank while it computes. It then ends its step, or the loop, at once. */
static void latecomer(void)
{
    for (int step = 0; next_step(2); step++) {
        if (rank == last)
            usleep(400000);
        sum(step ? 1 : LARGE);
        if (rank == last) {
            usleep(400000);
            check(keel_send(world, data, LARGE, KEEL_FLOAT32, 0, 0, NULL, &err));
        } else if (rank == 0) {
            check(keel_recv(world, data, LARGE, KEEL_FLOAT32, last, 0, NULL, &err));
        }
        if (step == 1)
            break;
    }
}

/* Rank 0 stays out of Keel from its start of a send until the test has seen what came of it. */
static void send_unattended(void)
{
    struct keel_request *request;
    sum(1);
    if (rank == 0) {
        check(keel_send(world, data, LARGE, KEEL_FLOAT32, last, 0, &request, &err));
        pause_for_the_test();
        check(keel_wait(request, -1, &err));
    } else if (rank == last) {
        check(keel_recv(world, data, LARGE, KEEL_FLOAT32, 0, 0, NULL, &err));
        printf("received %s\n", access("go", F_OK) == 0 ? "late" : "unattended");
    }
}

/* ---- These end the job ---- */

static void other_size(void)
{
    sum(rank == last ? 1 : LARGE);
}

static void other_root(void)
{
    check(keel_broadcast(world, data, 4, KEEL_FLOAT32, rank == last, NULL, &err));
}

static void unbalanced(void)
{
    size_t in[MOST_RANKS] = {0}, out[MOST_RANKS] = {rank == last};
    check(keel_alltoallv(world, NULL, in, data, out, KEEL_FLOAT32, NULL, &err));
}

static void other_message(void)
{
    if (rank == 0)
        check(keel_send(world, data, LARGE, KEEL_FLOAT32, last, 0, NULL, &err));
    if (rank == last)
        check(keel_recv(world, data, 2, KEEL_FLOAT32, 0, 0, NULL, &err));
}

static void other_step(void)
{
    for (int step = 0; next_step(2); step++) {
        if (step == 0 && rank == 0)
            check(keel_send(world, data, 1, KEEL_FLOAT32, last, 0, NULL, &err));
        if (step == 1 && rank == last)
            check(keel_recv(world, data, 1, KEEL_FLOAT32, 0, 0, NULL, &err));
    }
}

static void never_sent(void)
{
    while (next_step(2))
        if (rank == last)
            check(keel_recv(world, data, 1, KEEL_FLOAT32, 0, 0, NULL, &err));
}

static void never_received(void)
{
    while (next_step(2))
        if (rank == last)
            check(keel_send(world, data, LARGE, KEEL_FLOAT32, 0, 0, NULL, &err));
}

static void gone(void)
{
    sum(1);
    if (rank != last)
        sum(1);
}

static const struct {
    const char *name;
    void (*play)(void);
} scenes[] = {
    {"all-but-all-to-all", all_but_all_to_all},
    {"pause", pause_for_the_test},
    {"twins-in-the-loop", twins_in_the_loop},
    {"twins-after-a-retry", twins_after_a_retry},
    {"twins-after-a-death", twins_after_a_death},
    {"new-twins-after-a-death", new_twins_after_a_death},
    {"lookalikes", lookalikes},
    {"forks", forks},
    {"destroy-early", destroy_early},
    {"destroy-while-sending", destroy_while_sending},
    {"latecomer", latecomer},
    {"send-unattended", send_unattended},
    {"other-size", other_size},
    {"other-root", other_root},
    {"unbalanced", unbalanced},
    {"other-message", other_message},
    {"other-step", other_step},
    {"never-sent", never_sent},
    {"never-received", never_received},
    {"gone", gone},
};

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    check(keel_join(&job, &err));
    world = keel_world(job);
    rank = keel_rank(world);
    size = keel_size(world);
    last = size - 1;
    expect(size <= MOST_RANKS, "the world is small enough");
    for (int word = 1; word < argc; word++) {
        size_t i = 0;
        while (strcmp(scenes[i].name, argv[word]) != 0)
            expect(++i < sizeof scenes / sizeof *scenes, "the scene exists");
        scenes[i].play();
    }
    keel_leave(job);
    printf("rank %d played\n", rank);
    return 0;
}
