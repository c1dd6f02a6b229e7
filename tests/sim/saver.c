/* An agent's part in saves and loads, on a disk that all share, and what is promised of them. */
#include "sim.h"

enum { OWN, WARD };

static const struct snapshot *slots_of(const struct agent *agent, int side, int rank)
{
    return side == OWN ? agent->ranks[rank].slots : agent->copies[rank];
}

static int count_of(const struct agent *agent, int side)
{
    return side == OWN ? agent->rank_count : agent->places > 1 ? agent->ward_count : 0;
}

static int place_of(const struct agent *agent, int side)
{
    return (agent->place + agent->places - side) % agent->places;
}

/* The first rank's, if all of the side have it. */
static const struct snapshot *find(const struct agent *agent, int side, struct keel_generation wanted)
{
    const struct snapshot *found = NULL;
    for (int rank = count_of(agent, side) - 1; rank >= 0; rank--) {
        found = slots_of(agent, side, rank);
        found += found->generation != wanted.step || found->written_in != wanted.written_in;
        if (found->generation != wanted.step || found->written_in != wanted.written_in ||
            wanted.step == KEEL_NO_STEP)
            return NULL;
    }
    return found;
}

static struct keel_holding holding_of(const struct agent *agent, int side)
{
    struct keel_holding holding = {0};
    for (int slot = 0; slot < 2 && count_of(agent, side); slot++) {
        const struct snapshot *snapshot = &slots_of(agent, side, 0)[slot];
        struct keel_generation generation = {snapshot->generation, snapshot->written_in};
        if (find(agent, side, generation))
            holding.slots[slot] = generation;
    }
    return holding;
}

static void answer(struct sim *sim, struct machine *machine, struct keel_saving_answer what)
{
    what.round = machine->agent.saver.round;
    machine->agent.saver.answered = !what.unsettled;
    agent_report(sim, machine, (struct keel_item){.kind = KEEL_ITEM_HAVE, .answer = what});
}

/* The disk fails only the first try of the job's last save. */
static bool fails(struct sim *sim, struct machine *machine, const struct keel_saving *saving)
{
    if (saving->why < KEEL_SAVE_STOP || saving->retry || !sim_chance(sim, 100))
        return false;
    answer(sim, machine, (struct keel_saving_answer){.failed = true, .retry = KEEL_RETRY_THERE});
    return true;
}

static void survey(struct sim *sim, struct machine *machine)
{
    struct agent *agent = &machine->agent;
    agent->saver.surveyed = agent->saver.round;
    struct keel_saving_answer what = {.own = holding_of(agent, OWN), .ward = holding_of(agent, WARD)};
    for (int i = 0; i < agent->rank_count; i++)
        what.unsettled |= agent->ranks[i].process.phase == RANK_WRITING && agent->ranks[i].process.claimed;
    answer(sim, machine, what);
}

/* Only a recovery, which drops the snapshots of abandoned steps, may take the chosen one away. */
static void copy(struct sim *sim, struct machine *machine, const struct keel_view *view)
{
    struct agent *agent = &machine->agent;
    struct saver *saver = &agent->saver;
    for (int side = OWN; side <= WARD; side++) {
        bool writes = saver->surveyed + 1 == saver->round && count_of(agent, side) &&
                      (saver->stood_in[side] == saver->round) == (side == WARD);
        const struct snapshot *snapshot = writes ? find(agent, side, view->saving.chosen) : NULL;
        saver->copies[side] = snapshot ? *snapshot : (struct snapshot){0};
        sim->saw[SAW_STAND_IN] |= snapshot && side == WARD;
        if (writes && !snapshot) {
            promise(sim, agent->resumed_epoch > view->saving.chosen.written_in, machine,
                    "has lost the snapshot that it is to write");
            answer(sim, machine, (struct keel_saving_answer){.failed = true});
            return;
        }
    }
    saver->copied = true;
    faults_cue(sim, CUE_SAVE, machine);
}

static struct snapshot *draft_of(struct job *job, uint64_t step, uint32_t written_in)
{
    return job->disk.drafts[step % DRAFTS][written_in % DRAFTS];
}

static void write_shards(struct sim *sim, struct machine *machine, const struct keel_saving *saving)
{
    struct agent *agent = &machine->agent;
    if (fails(sim, machine, saving))
        return;
    for (int side = OWN; side <= WARD; side++)
        if (agent->saver.copies[side].written_in)
            draft_of(agent->job, agent->saver.copies[side].generation,
                     agent->saver.copies[side].written_in)[place_of(agent, side)] = agent->saver.copies[side];
    answer(sim, machine, (struct keel_saving_answer){0});
}

static void publish(struct sim *sim, struct machine *machine, const struct keel_saving *saving)
{
    if (fails(sim, machine, saving))
        return;
    struct keel_generation chosen = saving->chosen;
    struct disk *disk = &machine->agent.job->disk;
    int places = keel_cluster_scene(machine->agent.cluster).roster->places;
    const struct snapshot *draft = draft_of(machine->agent.job, chosen.step, chosen.written_in);
    for (const struct snapshot *shard = draft; shard < draft + places; shard++)
        promise(sim,
                shard->generation == chosen.step && shard->written_in == chosen.written_in &&
                    shard->state == draft->state,
                machine, "is to publish without the right shard of place %d", (int)(shard - draft));
    disk->published[disk->count++ % KEPT_CHECKPOINTS] = (struct checkpoint){
        .snapshot = *draft,
        .damaged_place = sim_chance(sim, 300) ? (int)random_below(&sim->random, (size_t)places) : -1};
    answer(sim, machine, (struct keel_saving_answer){0});
}

static void load(struct sim *sim, struct machine *machine, const struct keel_saving *saving)
{
    struct agent *agent = &machine->agent;
    const struct disk *disk = &agent->job->disk;
    struct snapshot loaded = {.generation = KEEL_NO_STEP};
    uint64_t serial = KEEL_LESSER(disk->count, saving->ceiling - 1);
    while (serial && disk->count - serial < KEPT_CHECKPOINTS &&
           disk->published[(serial - 1) % KEPT_CHECKPOINTS].damaged_place % agent->places == agent->place)
        serial--;
    serial = disk->count - serial < KEPT_CHECKPOINTS ? serial : 0;
    if (serial) {
        loaded = disk->published[(serial - 1) % KEPT_CHECKPOINTS].snapshot;
        loaded.written_in = saving->chosen.written_in;
    }
    for (struct rank *rank = agent->ranks; rank < agent->ranks + agent->rank_count; rank++) {
        promise(sim, rank->process.phase == RANK_UNSTARTED, machine, "loads under running ranks");
        rank->slots[0] = loaded;
        rank->slots[1] = (struct snapshot){.generation = KEEL_NO_STEP};
    }
    agent->saver.loaded = serial;
    answer(sim, machine, (struct keel_saving_answer){.serial = serial, .loaded.step = loaded.generation});
}

bool saver_lets_write(const struct agent *agent, const struct snapshot *slot)
{
    const struct keel_saving *saving = &keel_cluster_scene(agent->cluster).view->saving;
    if (saving->phase == KEEL_SAVING_SURVEY || saving->why >= KEEL_SAVE_RESIZE)
        return false;
    bool copied = agent->saver.round == saving->round && agent->saver.copied;
    return saving->phase != KEEL_SAVING_WRITING || copied || slot->generation == KEEL_NO_STEP ||
           slot->generation < saving->chosen.step;
}

void saver_work(struct sim *sim, struct machine *machine)
{
    struct agent *agent = &machine->agent;
    struct saver *saver = &agent->saver;
    const struct keel_view *view = keel_cluster_scene(agent->cluster).view;
    if (!view)
        return;
    struct keel_saving saving = view->saving;
    if (saver->round != saving.round)
        saver->answered = saver->copied = false;
    saver->round = saving.round;
    if (saving.phase == KEEL_SAVING_IDLE && view->course.looped && sim_chance(sim, sim->plan.saving))
        agent_report(sim, machine,
                     (struct keel_item){.kind = KEEL_ITEM_WISH, .wish = {saving.round, KEEL_SAVE_DUE, 0}});
    else if (saving.phase == KEEL_SAVING_IDLE || saver->answered || !sim_chance(sim, 500))
        return;
    else if (saving.phase == KEEL_SAVING_PUBLISHING && view->controller == machine->node)
        publish(sim, machine, &saving);
    else if (saving.phase <= KEEL_SAVING_WRITING && agent->ending &&
             (!agent->ranks || agent->shape != view->shape.changes))
        answer(sim, machine, (struct keel_saving_answer){0});
    else if (saving.phase == KEEL_SAVING_SURVEY && agent->ranks)
        survey(sim, machine);
    else if (saving.phase == KEEL_SAVING_WRITING && agent->ranks && !saver->copied)
        copy(sim, machine, view);
    else if (saving.phase == KEEL_SAVING_WRITING && agent->ranks)
        write_shards(sim, machine, &saving);
    else if (saving.phase == KEEL_SAVING_LOADING && agent->ranks && !agent->fetching)
        load(sim, machine, &saving);
}

void saver_on_news(struct machine *machine, const struct keel_item *news)
{
    struct agent *agent = &machine->agent;
    for (int side = OWN; news->kind == KEEL_ITEM_STAND_IN && agent->ranks && side <= WARD; side++)
        if (place_of(agent, side) == news->stand_in.place)
            agent->saver.stood_in[side] = news->stand_in.round;
}

/* Once for each piece of news. */
void check_saving(struct sim *sim, struct machine *machine, const struct keel_item *news)
{
    const struct agent *agent = &machine->agent;
    const struct job *job = agent->job;
    const struct keel_save_result *result = &news->saved;
    if (news->kind == KEEL_ITEM_LOADED) {
        const struct checkpoint *loaded = &job->disk.published[(agent->saver.loaded - 1) % KEPT_CHECKPOINTS];
        sim->saw[SAW_FALLBACK] = true;
        promise(sim, !agent->saver.loaded || loaded->damaged_place < 0, machine,
                "has loaded a damaged checkpoint");
    }
    if (news->kind != KEEL_ITEM_SAVED || result->retry)
        return;
    sim->saw[result->why >= KEEL_SAVE_STOP ? SAW_DUMP : SAW_CHECKPOINT] |=
        result->outcome == KEEL_SAVE_PUBLISHED;
    promise(sim, !result->resumable || job->disk.count, machine,
            "is said to be saved, with nothing on the disk");
    if (result->why >= KEEL_SAVE_STOP &&
        job_has_a_copy_of_everything(job, keel_cluster_scene(agent->cluster)))
        promise(sim, result->outcome <= KEEL_SAVE_NEEDLESS && result->on_disk.step >= job->safe_generation,
                machine, "has not saved step %d, though a copy of everything has survived",
                (int)job->safe_generation);
}
