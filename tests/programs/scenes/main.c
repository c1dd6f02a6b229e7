/* scenes SCENE...: short plays about ranks that are late, gone or of two minds. The last rank is the odd one.
 * Each rank ends with "rank R played", or with the error that it got. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stage.h"

/* An all-reduce this large has more rounds than run at once. */
enum { LARGE = 2500000, PERIOD = 1021 };

static float data[LARGE];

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

static const struct scene scenes[] = {
    {"all-but-all-to-all", all_but_all_to_all},
    {"pause", pause_for_the_test},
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
    {NULL, NULL},
};

static const struct scene *find(const struct scene *scene, const char *name)
{
    while (scene->name && strcmp(scene->name, name) != 0)
        scene++;
    return scene;
}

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
        const struct scene *scene = find(scenes, argv[word]);
        if (!scene->name)
            scene = find(twin_scenes, argv[word]);
        expect(scene->name, "the scene exists");
        scene->play();
    }
    keel_leave(job);
    printf("rank %d played\n", rank);
    return 0;
}
