/* What the members agree on, whom they blame, and how they exit. */
#include <stdlib.h>
#include <xxhash.h>

#include "control/bytes.h"
#include "control/scene.h"
#include "sim.h"

static struct digest *find(const struct digests *digests, uint64_t first, uint64_t second)
{
    for (size_t i = digests->count; i--;)
        if (digests->items[i].key[0] == first && digests->items[i].key[1] == second)
            return &digests->items[i];
    return NULL;
}

/* Whether the value is the first for its key, or the same as the first. */
static bool agrees(struct digests *digests, uint64_t first, uint64_t second, uint64_t value)
{
    const struct digest *known = find(digests, first, second);
    if (known)
        return known->value == value;
    if (digests->count % 32 == 0)
        digests->items = sim_grow(digests->items, digests->count, digests->count + 32, sizeof *known);
    digests->items[digests->count++] = (struct digest){{first, second}, value};
    return true;
}

static size_t size_of(const struct keel_view *view)
{
    return (size_t)(keel_view_news(view) - (const char *)view) + view->news_size;
}

void check_packet(struct sim *sim, struct machine *machine, const struct keel_packet *packet)
{
    struct job *job = machine->agent.job;
    promise(sim, packet->term >= machine->agent.term, machine, "goes back to term %d",
            (int)(packet->term >> 32));
    machine->agent.term = packet->term;
    if (!job || (packet->type != KEEL_PACKET_PROPOSE && packet->type != KEEL_PACKET_COMMIT))
        return;
    struct keel_stamp stamp = keel_view_in(packet->blob)->stamp;
    if (!job->proposal || keel_stamp_after(stamp, keel_view_in(job->proposal)->stamp)) {
        keel_blob_drop(job->proposal);
        job->proposal = keel_blob_share(packet->blob);
        note_doom(sim);
    }
    promise(sim, agrees(&job->controllers, stamp.term, 0, machine->agent.member), machine,
            "is a second controller in term %d", (int)(stamp.term >> 32));
    promise(sim,
            agrees(&job->proposals, stamp.term, stamp.version,
                   XXH3_64bits(packet->blob->data, packet->blob->size)),
            machine, "sends a second view as version %d", (int)stamp.version);
}

static void check_order(struct sim *sim, const struct machine *machine, const struct keel_view *earlier,
                        const struct keel_view *later)
{
    promise(sim,
            later->stamp.version > earlier->stamp.version && later->course.epoch >= earlier->course.epoch &&
                later->course.starts >= earlier->course.starts && later->news_count >= earlier->news_count &&
                later->ending.begun >= earlier->ending.begun,
            machine, "view %d goes back behind view %d", (int)later->stamp.version,
            (int)earlier->stamp.version);
}

static void note_newest(struct sim *sim, struct job *job, const struct keel_view *view)
{
    if (job->view && keel_view_in(job->view)->stamp.term != view->stamp.term) {
        sim->saw[SAW_SECOND_ELECTION] = sim->saw[SAW_ELECTION];
        sim->saw[SAW_ELECTION] = true;
    }
    keel_blob_drop(job->roster);
    job->roster = keel_roster_in_shape(job->founding, &view->shape);
    keel_blob_drop(job->view);
    job->view = keel_blob_of(view, size_of(view));
}

void check_view(struct sim *sim, struct machine *machine)
{
    struct agent *agent = &machine->agent;
    const struct keel_view *view = keel_cluster_scene(agent->cluster).view,
                           *newest = keel_view_in(agent->job->view);
    promise(sim, !keel_stamp_after(agent->stamp, view->stamp), machine, "goes back to an older view");
    if (!keel_stamp_after(view->stamp, agent->stamp))
        return;
    agent->stamp = view->stamp;
    promise(sim, agrees(&agent->job->views, view->stamp.version, 0, XXH3_64bits(view, size_of(view))),
            machine, "holds another view %d than its peers", (int)view->stamp.version);
    if (newest && keel_stamp_after(newest->stamp, view->stamp)) {
        check_order(sim, machine, view, newest);
    } else if (!newest || keel_stamp_after(view->stamp, newest->stamp)) {
        if (newest)
            check_order(sim, machine, newest, view);
        note_newest(sim, agent->job, view);
    }
}

/* Of two members that lose touch, the lower goes on, whichever is at fault. */
static bool was_one_of_two(struct sim *sim, const struct job *job)
{
    int members = 0;
    for (int node = 0; node < sim->plan.nodes; node++)
        members += keel_scene_seat(job_scene(job), node)->member != 0;
    return members == 2 && sim->cuts_until;
}

static void check_loss(struct sim *sim, struct machine *machine, const struct keel_item *news)
{
    const struct machine *lost = &sim->machines[news->loss.node];
    struct job *job = machine->agent.job;
    struct agent *agent = job->view ? job_agent(sim, keel_scene_seat(job_scene(job), lost->node)) : NULL;
    sim->saw[SAW_CLOSED] |= news->loss.cause == KEEL_LOSS_CLOSED;
    sim->saw[SAW_SILENT] |= news->loss.cause == KEEL_LOSS_SILENT;
    if (agent && news->loss.cause == KEEL_LOSS_SILENT)
        promise(sim, agent->troubled |= was_one_of_two(sim, job), machine,
                "node %d is evicted, though it was always in reach", lost->node);
    if (news->loss.cause == KEEL_LOSS_CLOSED)
        promise(sim, !agent, machine, "node %d is said to be gone, but its agent lives", lost->node);
}

/* Then a rank may wait for its snapshots, or its report may not get through. */
static bool is_any_place_troubled(struct sim *sim, const struct job *job)
{
    for (int place = 0; place < job_scene(job).roster->places; place++) {
        const struct keel_seat *holder = keel_scene_holder(job_scene(job), place);
        const struct agent *agent = job_agent(sim, holder);
        if (holder && (!agent || agent->troubled))
            return true;
    }
    return false;
}

/* Once for each piece of news. */
static void check_truth(struct sim *sim, struct machine *machine, const struct keel_item *news)
{
    struct job *job = machine->agent.job;
    if (news->origin)
        promise(sim, agrees(&job->reports, news->origin, news->report, news->number), machine,
                "a report has become news twice");
    check_saving(sim, machine, news);
    check_orders(sim, machine, news);
    if (news->kind == KEEL_ITEM_LOST) {
        check_loss(sim, machine, news);
    } else if (news->kind == KEEL_ITEM_EVENT && news->event.type == KEEL_EV_DIED) {
        promise(sim, sim->deaths[news->event.rank]-- > 0, machine, "rank %d has not died", news->event.rank);
    } else if (news->kind == KEEL_ITEM_WEDGED) {
        sim->saw[SAW_WEDGED] = true;
        promise(sim, sim->hung[news->rank] || is_any_place_troubled(sim, job), machine,
                "rank %d is not stuck", news->rank);
    } else if (news->kind == KEEL_ITEM_ABSENT) {
        promise(sim, false, machine, "rank %d has not left before the loop", news->rank);
    } else if (news->kind == KEEL_ITEM_RESTART) {
        sim->saw[SAW_RESTART] = true;
        promise(sim, news->restart != KEEL_RESTART_DIFFERS, machine, "no prologue has differed");
    } else if (news->kind == KEEL_ITEM_VERDICT && news->verdict.kind == KEEL_CRASH_LOOP) {
        promise(sim, sim->rank_faults >= KEEL_CRASHES_AT_A_STEP, machine, "there was no crash loop");
        job->crash_loop = true;
    }
}

void check_news(struct sim *sim, struct machine *machine, const struct keel_item *news)
{
    struct agent *agent = &machine->agent;
    struct digests *log = &agent->job->news;
    promise(sim, news->number > agent->news_count, machine, "hears news %d again", (int)news->number);
    if (!find(log, news->number, 0))
        check_truth(sim, machine, news);
    /* The digest covers all news so far, those in the baggage too. */
    agent->news_count = news->number;
    agent->news_digest = XXH3_64bits_withSeed(news, keel_item_span(news), agent->news_digest);
    promise(sim, agrees(log, news->number, 0, agent->news_digest), machine,
            "has heard other news than its peers, up to number %d", (int)news->number);
    if (news->kind == KEEL_ITEM_NOTE && news->origin == agent->member)
        promise(sim, strtoull(keel_item_text(news), NULL, 10) == ++agent->notes_heard, machine,
                "its note %d is lost", (int)agent->notes_heard);
}

void check_exit(struct sim *sim, struct machine *machine, const struct keel_duty *duty)
{
    const struct agent *agent = &machine->agent;
    struct job *job = agent->job;
    int status = duty->ending.status;
    bool excused =
        sim->unable_ns >= REPLACE_TIME / 4 || sim->end_requested || (job && (job->crash_loop || job->doomed));
    promise(sim, status != KEEL_EXIT_USAGE, machine, "is refused as bad usage");
    if (!job) {
        promise(sim, sim->job || excused || machine->troubled_until || sim->machines[0].troubled_until,
                machine, "gives up joining, though all nodes were there");
        return;
    }
    promise(sim, status || job->completed || sim->end_requested, machine,
            "exits with 0 before the last step");
    if (agent->troubled || agent->outnumbered)
        return;
    promise(sim, job->status < 0 || job->status == status || job->doomed, machine,
            "exits with %d, and another with %d", status, job->status);
    promise(sim, !status || excused, machine, "gives up, though the job could have gone on");
    /* A majority may still come back for the others. */
    if (!keel_cluster_is_adrift(agent->cluster))
        job->status = status;
    sim->saw[status ? SAW_GIVING_UP : SAW_FINISH] = true;
}
