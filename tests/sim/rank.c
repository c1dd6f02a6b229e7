/* A rank, as src/job/loop.c leads it through the loop. Its state is a hash of all that led to it, in which
 * a step that runs again gives another result. */
#include "sim.h"

static void report(struct sim *sim, struct machine *machine, const struct rank *rank, struct keel_event event)
{
    event.rank = rank->number;
    event.epoch = rank->process.epoch;
    agent_report(sim, machine,
                 (struct keel_item){.kind = KEEL_ITEM_EVENT, .start = rank->process.start, .event = event});
}

void rank_announce(struct sim *sim, struct machine *machine, const struct rank *rank,
                   enum keel_event_type type)
{
    report(sim, machine, rank, (struct keel_event){.type = type});
}

void rank_start(struct agent *agent, struct rank *rank)
{
    rank->process = (struct process){.phase = RANK_STARTING, .start = agent->starts, .state = FIRST_STATE};
}

void rank_die(struct sim *sim, struct machine *machine, struct rank *rank, bool from_outside)
{
    struct process *process = &rank->process;
    uint64_t step = process->stepped && process->phase != RANK_PARKED ? process->next - 1 : KEEL_NO_STEP;
    sim->deaths[rank->number]++;
    report(sim, machine, rank,
           (struct keel_event){.type = KEEL_EV_DIED, .step = step, .from_outside = from_outside});
    *process = (struct process){.phase = RANK_DEAD};
}

static void park(struct sim *sim, struct machine *machine, struct rank *rank)
{
    struct process *process = &rank->process;
    struct keel_event ready = {.type = KEEL_EV_READY,
                               .ready = {.frontier = rank->frontier, .replaceable = true}};
    for (int slot = 0; slot < 2; slot++) {
        ready.ready.held[slot] = rank->slots[slot].generation;
        ready.ready.written_in[slot] = rank->slots[slot].written_in;
    }
    process->phase = RANK_PARKED;
    process->epoch = machine->agent.epoch;
    process->meetings = 0;
    process->arrived = false;
    job_epoch(sim, machine->agent.job, process->epoch)->parked++;
    report(sim, machine, rank, ready);
}

static bool hears_all(struct sim *sim, const struct machine *machine)
{
    struct keel_scene scene = keel_cluster_scene(machine->agent.cluster);
    for (int place = 0; sim->now < sim->cuts_until && place < scene.roster->places; place++) {
        const struct keel_seat *seat = keel_scene_holder(scene, place);
        if (!seat || !network_carries(sim, seat->node, machine->node))
            return false;
    }
    return true;
}

static void arrive(struct sim *sim, const struct machine *machine, struct rank *rank, struct meeting *meeting)
{
    struct process *process = &rank->process;
    if (!meeting->arrived++) {
        meeting->step = process->next;
        meeting->state = process->state;
    }
    promise(sim, meeting->step == process->next && meeting->state == process->state, machine,
            "rank %d has another state than its peers before step %d", rank->number, (int)process->next);
    meeting->sum += mix(process->state, (uint64_t)process->epoch << 32 | (uint64_t)rank->number);
    if (machine->agent.halts > machine->agent.released)
        meeting->halt = KEEL_GREATER(meeting->halt, machine->agent.halts);
    meeting->halt = KEEL_GREATER(meeting->halt, process->halt);
    process->arrived = true;
}

/* The next collective of all ranks, once this one has passed it. */
static struct meeting *meet(struct sim *sim, const struct machine *machine, struct rank *rank)
{
    const struct agent *agent = &machine->agent;
    struct process *process = &rank->process;
    if (agent->met[KEEL_PARTY_RANKS] != process->epoch)
        return NULL;
    struct epoch *epoch = job_epoch(sim, agent->job, process->epoch);
    if (process->meetings == epoch->meeting_count) {
        epoch->meeting_count += 16;
        epoch->meetings =
            sim_grow(epoch->meetings, process->meetings, epoch->meeting_count, sizeof *epoch->meetings);
    }
    struct meeting *meeting = &epoch->meetings[process->meetings];
    if (!process->arrived)
        arrive(sim, machine, rank, meeting);
    if (meeting->arrived < agent->world || !hears_all(sim, machine))
        return NULL;
    process->arrived = false;
    process->meetings++;
    return meeting;
}

static void begin_step(struct sim *sim, struct machine *machine, struct rank *rank)
{
    struct job *job = machine->agent.job;
    struct process *process = &rank->process;
    promise(sim, !job->paused || process->epoch != job->resumed_epoch, machine,
            "rank %d begins a step in a pause", rank->number);
    process->halt = 0;
    process->phase = RANK_COMPUTING;
    process->stepped = true;
    process->next++;
    rank->frontier = KEEL_GREATER(rank->frontier, process->next);
    if (process->epoch == job->resumed_epoch)
        job->reached = KEEL_GREATER(job->reached, process->next);
}

static struct snapshot *spare_slot(struct rank *rank)
{
    uint64_t keep = rank->process.generation;
    return &rank->slots[keep != KEEL_NO_STEP && rank->slots[0].generation == keep];
}

static void begin_writing(const struct agent *agent, struct rank *rank)
{
    if ((rank->process.claimed = saver_lets_write(agent, spare_slot(rank))))
        *spare_slot(rank) = (struct snapshot){.generation = KEEL_NO_STEP};
    rank->process.phase = RANK_WRITING;
}

static void resume(struct sim *sim, struct machine *machine, struct rank *rank)
{
    struct process *process = &rank->process;
    struct keel_resume from = machine->agent.resume;
    process->generation = from.generation;
    process->resume_frontier = from.frontier;
    process->halt = from.halt;
    process->stepped = process->settled = false;
    if (from.generation == KEEL_NO_STEP) {
        promise(sim, process->state == FIRST_STATE, machine,
                "rank %d is to begin at step 0 with the state of a later one", rank->number);
        process->next = 0;
        begin_writing(&machine->agent, rank);
        return;
    }
    const struct snapshot *slot = &rank->slots[rank->slots[1].generation == from.generation];
    promise(sim, slot->generation == from.generation && slot->written_in == from.written_in, machine,
            "rank %d does not hold generation %d of epoch %u", rank->number, (int)from.generation,
            from.written_in);
    process->state = slot->state;
    process->next = from.generation;
    if (process->halt)
        process->phase = RANK_AWAITING_COPY;
    else
        begin_step(sim, machine, rank);
}

static void pass_barrier(struct sim *sim, struct machine *machine, struct rank *rank)
{
    const struct agent *agent = &machine->agent;
    struct job *job = agent->job;
    struct process *process = &rank->process;
    if (process->epoch == job->resumed_epoch) {
        job->safe_epoch = process->epoch;
        job->safe_shape = agent->shape;
        job->safe_generation = process->generation;
    }
    if (process->halt) {
        process->phase = RANK_HALTED;
        report(sim, machine, rank, (struct keel_event){.type = KEEL_EV_HALTED, .halt = process->halt});
    } else if (!process->stepped)
        begin_step(sim, machine, rank);
    else if (process->next < (uint64_t)sim->plan.steps)
        begin_writing(agent, rank);
    else
        process->phase = RANK_VOTING;
}

static void pass_vote(struct sim *sim, struct machine *machine, struct rank *rank)
{
    struct process *process = &rank->process;
    if (process->stepped && !process->settled && process->next >= process->resume_frontier) {
        report(sim, machine, rank, (struct keel_event){.type = KEEL_EV_STEP_DONE, .step = process->next - 1});
        process->settled = true;
    }
    if (process->next >= (uint64_t)sim->plan.steps) {
        process->phase = RANK_LEAVING;
        return;
    }
    process->generation = process->next;
    if (process->stepped && !process->halt)
        begin_step(sim, machine, rank);
    else
        process->phase = RANK_AWAITING_COPY;
}

static void pass(struct sim *sim, struct machine *machine, struct rank *rank, struct meeting *meeting)
{
    struct process *process = &rank->process;
    bool first = !meeting->passed;
    meeting->passed = true;
    if (process->phase == RANK_COMPUTING) {
        process->state = meeting->sum;
        process->phase = RANK_AWAITING_COPY;
        if (first) {
            trace(sim, machine, "computes step %d in epoch %u", (int)process->next - 1, process->epoch);
            faults_cue(sim, CUE_STEP, machine);
        }
    } else if (process->phase == RANK_AT_BARRIER) {
        pass_barrier(sim, machine, rank);
    } else if (process->phase == RANK_VOTING) {
        /* A packet from before a partition can release a held rank, which may then find a vote that others
         * passed long ago. That step is not the minority's. */
        if (first && process->stepped)
            check_step(sim, machine);
        process->halt = meeting->halt;
        pass_vote(sim, machine, rank);
    } else {
        process->phase = RANK_EPILOGUE;
        machine->agent.job->completed = true;
        rank_announce(sim, machine, rank, KEEL_EV_LEFT);
    }
}

static void advance_in_epoch(struct sim *sim, struct machine *machine, struct rank *rank)
{
    struct process *process = &rank->process;
    struct meeting *meeting;
    if (process->epoch != machine->agent.epoch) {
        park(sim, machine, rank);
    } else if (process->phase == RANK_PARKED) {
        if (machine->agent.resumed_epoch == process->epoch)
            resume(sim, machine, rank);
    } else if (process->phase == RANK_WRITING) {
        begin_writing(&machine->agent, rank);
    } else if (process->phase == RANK_HALTED) {
        if (machine->agent.released >= process->halt)
            begin_step(sim, machine, rank);
    } else if (process->phase == RANK_AWAITING_COPY) {
        if (place_has_copied(sim, machine, rank))
            process->phase = RANK_AT_BARRIER;
    } else if ((meeting = meet(sim, machine, rank))) {
        pass(sim, machine, rank, meeting);
    }
}

void rank_advance(struct sim *sim, struct machine *machine, struct rank *rank)
{
    struct process *process = &rank->process;
    if (process->phase < RANK_STARTING || process->wedged)
        return;
    if (process->phase == RANK_STARTING) {
        if (!sim_chance(sim, 400))
            return;
        process->phase = RANK_PROLOGUE;
        process->epoch = machine->agent.epoch;
        rank_announce(sim, machine, rank, KEEL_EV_JOINED);
    } else if (process->phase == RANK_PROLOGUE) {
        rank_announce(sim, machine, rank, KEEL_EV_PROTECTS);
        park(sim, machine, rank);
    } else if (process->phase == RANK_WRITING && process->claimed) {
        *spare_slot(rank) = (struct snapshot){process->next, process->state, process->epoch};
        process->phase = RANK_VOTING;
    } else if (process->phase == RANK_EPILOGUE) {
        if (!sim_chance(sim, 300))
            return;
        process->phase = RANK_EXITED;
        rank_announce(sim, machine, rank, KEEL_EV_EXITED);
    } else {
        advance_in_epoch(sim, machine, rank);
    }
}
