/* The machines, their clocks, and the loop over events. An agent does one thing at a time. */
#include <stdlib.h>
#include <string.h>

#include "sim.h"

/* The time between the turns in which all ranks may move on. */
#define LONGEST_WORK (30 * KEEL_MS)
#define LONGEST_WORK_AT_SCALE (150 * KEEL_MS)

void *sim_grow(void *array, size_t count, size_t new_count, size_t size)
{
    char *grown = array ? realloc(array, new_count * size) : calloc(new_count ? new_count : 1, size);
    if (!grown)
        abort();
    if (array)
        memset(grown + count * size, 0, (new_count - count) * size);
    return grown;
}

void sim_schedule(struct sim *sim, int64_t at, struct event event)
{
    struct event *copy = malloc(sizeof *copy);
    if (!copy)
        abort();
    *copy = event;
    keel_blob_share(event.packet.blob);
    sim->boots_due += event.kind == EVENT_BOOT;
    queue_push(&sim->queue, at, copy);
}

static void discard(struct event *event)
{
    keel_blob_drop(event->packet.blob);
    free(event);
}

static int64_t clock_at(const struct machine *machine, int64_t time)
{
    return machine->clock_offset + time * (1000 + machine->drift) / 1000;
}

int64_t sim_clock(const struct sim *sim, const struct machine *machine)
{
    return clock_at(machine, sim->now);
}

int64_t sim_time_of(const struct sim *sim, const struct machine *machine, int64_t clock)
{
    if (clock <= sim_clock(sim, machine))
        return sim->now;
    if (clock - machine->clock_offset > 1000000 * KEEL_SECOND)
        return KEEL_NEVER;
    return ((clock - machine->clock_offset) * 1000 + 999 + machine->drift) / (1000 + machine->drift);
}

struct sim *sim_create(const struct plan *plan, uint64_t seed, bool tracing)
{
    struct sim *sim = sim_grow(NULL, 0, 1, sizeof *sim);
    struct random *random = &sim->random;
    size_t nodes = (size_t)plan->nodes, ranks = 0;
    *sim = (struct sim){.plan = *plan, .random = random_stream(seed, 1), .tracing = tracing};
    sim->machines = sim_grow(NULL, 0, nodes, sizeof *sim->machines);
    sim->links = sim_grow(NULL, 0, keel_divide_up(nodes * nodes, 8), 1);
    for (int node = 0; node < plan->nodes; node++) {
        struct machine *machine = &sim->machines[node];
        machine->node = node;
        machine->ranks = plan->ranks ? plan->ranks : 1 + (int)random_below(random, 3);
        machine->clock_offset = (int64_t)random_below(random, 1000000 * KEEL_SECOND);
        machine->drift = (int64_t)random_below(random, 2 * (size_t)plan->drift + 1) - plan->drift;
        ranks += (size_t)machine->ranks;
        sim_schedule(sim, (int64_t)random_below(random, (size_t)plan->stagger_ms * KEEL_MS),
                     (struct event){.kind = EVENT_BOOT, .node = node});
    }
    sim->deaths = sim_grow(NULL, 0, ranks, sizeof *sim->deaths);
    sim->hung = sim_grow(NULL, 0, ranks, sizeof *sim->hung);
    sim->calm_at = plan->stagger_ms * KEEL_MS;
    sim_schedule(sim, 0, (struct event){.kind = EVENT_WORK});
    if (tracing)
        trace_plan(sim);
    faults_arm(sim);
    return sim;
}

static struct event *take_from_inbox(struct machine *machine)
{
    struct event *event = machine->inbox;
    if (event)
        machine->inbox = event->next;
    return event;
}

void sim_destroy(struct sim *sim)
{
    struct event *event;
    sim->tracing = false;
    free(sim->links);
    sim->links = NULL;
    for (int node = 0; node < sim->plan.nodes; node++) {
        agent_stop(sim, &sim->machines[node], false);
        while ((event = take_from_inbox(&sim->machines[node])))
            discard(event);
    }
    while ((event = queue_pop(&sim->queue, &sim->now)))
        discard(event);
    job_destroy(sim->job);
    free(sim->queue.heap);
    free(sim->machines);
    free(sim->deaths);
    free(sim->hung);
    free(sim);
}

static int64_t free_at(const struct machine *machine)
{
    return KEEL_GREATER(machine->paused_until, machine->busy_until);
}

static void await_turn(struct sim *sim, const struct machine *machine)
{
    sim_schedule(sim, KEEL_GREATER(sim->now, free_at(machine)),
                 (struct event){.kind = EVENT_FREE, .node = machine->node});
}

static void serve(struct sim *sim, struct machine *machine, struct event *event)
{
    if (network_receive(sim, machine, event))
        agent_handle(sim, machine, event);
    discard(event);
}

static void arrive(struct sim *sim, struct machine *machine, struct event *event)
{
    if (!machine->inbox && sim->now >= free_at(machine)) {
        serve(sim, machine, event);
        return;
    }
    if (machine->inbox) {
        machine->inbox_end->next = event;
    } else {
        machine->inbox = event;
        await_turn(sim, machine);
    }
    machine->inbox_end = event;
}

static void take_turn(struct sim *sim, struct machine *machine)
{
    if (sim->now >= free_at(machine))
        serve(sim, machine, take_from_inbox(machine));
    if (machine->inbox)
        await_turn(sim, machine);
}

static void work(struct sim *sim)
{
    check_liveness(sim);
    for (int node = 0; !sim->resting && node < sim->plan.nodes; node++) {
        struct machine *machine = &sim->machines[node];
        if (machine->agent.job && sim->now >= machine->paused_until)
            agent_work(sim, machine);
    }
    size_t longest = sim_is_large(sim) ? LONGEST_WORK_AT_SCALE : LONGEST_WORK;
    sim_schedule(sim, sim->now + 1 + (int64_t)random_below(&sim->random, longest),
                 (struct event){.kind = EVENT_WORK});
}

bool sim_step(struct sim *sim)
{
    struct event *event = queue_pop(&sim->queue, &sim->now);
    struct machine *machine = &sim->machines[event->node];
    switch (event->kind) {
    case EVENT_FREE:
        take_turn(sim, machine);
        break;
    case EVENT_BOOT:
        sim->boots_due--;
        agent_boot(sim, machine);
        break;
    case EVENT_WORK:
        work(sim);
        break;
    case EVENT_FAULT:
        faults_on_time(sim);
        break;
    default:
        arrive(sim, machine, event);
        event = NULL;
    }
    if (event)
        discard(event);
    return !sim->broken && (sim->agents || sim->boots_due);
}
