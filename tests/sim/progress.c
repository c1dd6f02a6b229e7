/* Who runs the ranks, what they load, and whether the job gets anywhere. */
#include <string.h>

#include "control/scene.h"
#include "sim.h"

#define TIME_TO_NOTICE (3 * LOSS_TIME)
#define TIME_TO_END (60 * KEEL_SECOND)

void check_holder(struct sim *sim, struct machine *machine)
{
    const struct agent *agent = &machine->agent;
    uint64_t *holder = &job_epoch(sim, agent->job, agent->epoch)->holders[agent->place];
    promise(sim, !*holder || *holder == agent->member, machine,
            "is the second member to run place %d in epoch %u", agent->place, agent->epoch);
    *holder = agent->member;
}

static bool lists_holders(const struct agent *agent, int party, const struct keel_blob *table)
{
    const int32_t *first = keel_roster_first_ranks(keel_cluster_scene(agent->cluster).roster);
    const uint64_t(*addresses)[2] = (const void *)table->data;
    int places = agent->places;
    if (table->size != (size_t)(party == KEEL_PARTY_RANKS ? first[places] : places) * sizeof *addresses)
        return false;
    for (int place = 0; place < places; place++) {
        const uint64_t *address = addresses[party == KEEL_PARTY_RANKS ? first[place] : place];
        if (address[0] != agent->job->epochs[agent->epoch].holders[place] || address[1] != agent->epoch)
            return false;
    }
    return true;
}

void check_addresses(struct sim *sim, struct machine *machine, int party, const struct keel_blob *table)
{
    const struct agent *agent = &machine->agent;
    struct keel_blob **checked = &job_epoch(sim, agent->job, agent->epoch)->addresses[party];
    if (*checked == table)
        return;
    promise(sim, lists_holders(agent, party, table), machine, "has wrong addresses for epoch %u",
            agent->epoch);
    keel_blob_drop(*checked);
    *checked = keel_blob_share((struct keel_blob *)table);
}

static bool is_kept(const struct job *job, struct keel_scene scene, int place)
{
    const struct keel_seat *seat = keel_scene_holder(scene, place);
    return seat && seat->member == job->epochs[job->safe_epoch].holders[place];
}

/* No place has been lost together with its buddy since all copies were last known to be whole. */
bool job_has_a_copy_of_everything(const struct job *job, struct keel_scene scene)
{
    int places = scene.roster->places;
    if (job->safe_shape != scene.view->shape.changes)
        return false;
    for (int place = 0; job->safe_epoch && place < places; place++)
        if (!is_kept(job, scene, place) && !is_kept(job, scene, (place + 1) % places))
            return false;
    return job->safe_epoch;
}

/* Whether ranks hold the generation after `from` out of different runs of its step. */
static bool holds_two_executions(const struct sim *sim, struct keel_resume from)
{
    uint32_t seen = 0;
    for (int node = 0; node < sim->plan.nodes; node++) {
        const struct agent *agent = &sim->machines[node].agent;
        for (int i = 0; i < 2 * agent->rank_count; i++) {
            const struct snapshot *slot = &agent->ranks[i / 2].slots[i % 2];
            if (slot->generation != from.generation + 1)
                continue;
            if (seen && seen != slot->written_in)
                return true;
            seen = slot->written_in;
        }
    }
    return false;
}

void check_resume(struct sim *sim, struct machine *machine, const struct keel_course *course)
{
    struct job *job = machine->agent.job;
    struct epoch *epoch = job_epoch(sim, job, course->epoch);
    struct keel_resume from = course->resume;
    promise(sim,
            !epoch->resumed ||
                (epoch->resume.generation == from.generation && epoch->resume.written_in == from.written_in),
            machine, "resumes epoch %u from another snapshot than its peers", course->epoch);
    promise(sim, epoch->parked == machine->agent.world, machine,
            "resumes epoch %u, in which %d of %d ranks have parked", course->epoch, epoch->parked,
            machine->agent.world);
    epoch->resumed = true;
    epoch->resume = from;
    if (course->epoch <= job->resumed_epoch)
        return;
    job->resumed_epoch = course->epoch;
    sim->saw[SAW_MIXED_COPIES] |= holds_two_executions(sim, from);
    if (job_has_a_copy_of_everything(job, keel_cluster_scene(machine->agent.cluster))) {
        promise(sim, from.generation != KEEL_NO_STEP, machine,
                "starts over, though a copy of everything has survived");
        promise(sim, from.generation >= job->safe_generation && job->reached <= from.generation + 2, machine,
                "goes back from step %d to step %d", (int)job->reached - 1, (int)from.generation);
        sim->saw[SAW_TWO_REPEATED] |= job->reached == from.generation + 2;
    } else {
        sim->saw[SAW_START_OVER] |= from.generation == KEEL_NO_STEP && job->reached;
        job->safe_epoch = 0;
        job->reached = 0;
    }
}

void check_step(struct sim *sim, struct machine *machine)
{
    const struct agent *agent = &machine->agent;
    promise(sim, !agent->outnumbered || sim->now - agent->outnumbered < TIME_TO_NOTICE, machine,
            "finishes a step in a minority");
}

static bool is_up(const struct sim *sim, int node)
{
    return sim->machines[node].agent.cluster && sim->now >= sim->machines[node].paused_until;
}

static bool are_in_touch(const struct sim *sim, int a, int b)
{
    return is_up(sim, a) && is_up(sim, b) && network_carries(sim, a, b) && network_carries(sim, b, a);
}

/* Among the members of the newest view. Half will do, with the lowest node. */
static bool reaches_majority(struct sim *sim, const struct job *job, int node)
{
    int members = 0, votes = 0;
    for (int other = 0; other < sim->plan.nodes; other++) {
        const struct keel_seat *seat = keel_scene_seat(job_scene(job), other);
        if (seat->member && job_agent(sim, seat) && are_in_touch(sim, node, other))
            votes += members ? 2 : 3;
        members += seat->member != 0;
    }
    return votes > members;
}

static bool has_living_majority(struct sim *sim, const struct job *job, const struct keel_view *view)
{
    struct keel_scene scene = {job_scene(job).roster, view};
    int members = 0, votes = 0;
    for (int node = 0; node < sim->plan.nodes; node++) {
        const struct keel_seat *seat = keel_scene_seat(scene, node);
        if (job_agent(sim, seat))
            votes += members ? 2 : 3;
        members += seat->member != 0;
    }
    return votes > members;
}

/* The survivors need a majority in the newest view that they know to be agreed, and in any that may be. */
static bool is_doomed(struct sim *sim, const struct job *job)
{
    const struct keel_view *known = NULL, *proposal = keel_view_in(job->proposal);
    for (int node = 0; node < sim->plan.nodes; node++) {
        const struct agent *agent = &sim->machines[node].agent;
        const struct keel_view *view = agent->job == job ? keel_cluster_scene(agent->cluster).view : NULL;
        if (view && (!known || keel_stamp_after(view->stamp, known->stamp)))
            known = view;
    }
    return !known || !has_living_majority(sim, job, known) ||
           !has_living_majority(sim, job, job_scene(job).view) ||
           (proposal && keel_stamp_after(proposal->stamp, known->stamp) &&
            !has_living_majority(sim, job, proposal));
}

void note_doom(struct sim *sim)
{
    for (struct job *job = sim->job; job && job->view && !sim_is_large(sim); job = job->older)
        job->doomed |= is_doomed(sim, job);
}

static bool is_usable(const struct sim *sim, int node)
{
    const struct machine *machine = &sim->machines[node];
    return is_up(sim, node) && !machine->unfit && !machine->agent.retired;
}

static bool reaches_enough(struct sim *sim, int node, int among)
{
    int usable = 0;
    for (int other = 0; other < among; other++)
        usable += is_usable(sim, other) && are_in_touch(sim, node, other);
    return usable >= sim_places(sim);
}

/* The controller, or else another member, is in touch with a majority and with enough nodes for all places.
 */
static bool could_go_on(struct sim *sim)
{
    const struct job *job = sim->job;
    if (sim->now < sim->storm_until)
        return false;
    if (!job || !job->view)
        return reaches_enough(sim, 0, sim_places(sim));
    for (int i = 0; i < sim->plan.nodes; i++) {
        int node = (job_scene(job).view->controller + i) % sim->plan.nodes;
        if (reaches_majority(sim, job, node))
            return reaches_enough(sim, node, sim->plan.nodes);
    }
    return false;
}

static void survey(struct sim *sim, struct machine *machine)
{
    struct agent *agent = &machine->agent;
    if (sim->now >= sim->cuts_until || !is_up(sim, machine->node) ||
        reaches_majority(sim, agent->job, machine->node))
        agent->outnumbered = 0;
    else if (!agent->outnumbered)
        agent->outnumbered = sim->now;
    bool all_is_well = sim->now > sim->calm_at + REPLACE_TIME && sim->now > agent->noted_at + REPLACE_TIME;
    promise(sim, agent->notes_heard == agent->notes_sent || !all_is_well || sim->unable_ns, machine,
            "its note %d has not come back", (int)agent->notes_sent);
}

void check_liveness(struct sim *sim)
{
    if (sim_is_large(sim))
        return;
    if (!could_go_on(sim))
        sim->unable_ns += sim->now - sim->surveyed_at;
    sim->surveyed_at = sim->now;
    for (struct machine *machine = sim->machines; machine < sim->machines + sim->plan.nodes; machine++) {
        if (machine->agent.job)
            survey(sim, machine);
        promise(sim, !machine->agent.cluster || sim->now < sim->calm_at + TIME_TO_END, machine,
                "is still there, long after the last fault");
    }
}
