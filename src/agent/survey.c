#include "agent/internal.h"

#include <string.h>

#include "control/bytes.h"

#define TIME_TO_ANSWER (500 * KEEL_MS)

struct keel_survey {
    struct keel_survey *next;
    struct keel_agent *agent;
    uint64_t id;
    struct event *timer;
    keel_survey_done *done;
    keel_survey_of_accounts_done *done_with_accounts; /* one of the two is set */
    void *context;
    struct keel_bytes accounts;
    int world, unanswered;
    struct keel_standing standings[];
};

static struct keel_accounts accounts_in(void *data, size_t size)
{
    return (struct keel_accounts){data, size / sizeof(struct keel_account)};
}

static void finish(struct keel_survey *survey, int world)
{
    struct keel_survey **link = &survey->agent->surveys;
    while (*link != survey)
        link = &(*link)->next;
    *link = survey->next;
    event_free(survey->timer);
    struct keel_accounts accounts = accounts_in(survey->accounts.data, world ? survey->accounts.size : 0);
    keel_accounts_sort(accounts);
    keel_resolve_waits(survey->standings, world, accounts, false);
    survey->agent->audit.in_use |= accounts.count > 0;
    if (survey->done)
        survey->done(survey->agent, survey->standings, world, survey->context);
    else
        survey->done_with_accounts(survey->agent, survey->standings, world, accounts);
    keel_bytes_free(&survey->accounts);
    free(survey);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_survey *survey = context;
    finish(survey, survey->world);
}

void keel_surveys_cancel(struct keel_agent *agent)
{
    while (agent->surveys)
        finish(agent->surveys, 0);
}

static bool has_ranks(const struct keel_agent *agent)
{
    return agent->board && !agent->retired && !agent->rejoining && !agent->moving;
}

/* Those of all its groups, unless one is asked for. */
static void take_accounts(struct keel_agent *agent, int rank, const struct keel_account *asked,
                          struct keel_bytes *accounts)
{
    const struct keel_ledger *ledger = keel_ledger_of(agent, rank);
    const struct keel_process *process = agent->ranks[rank].process;
    for (int i = 0; ledger && i < keel_ledger_used(ledger); i++) {
        if (asked && asked->group != ledger->groups[i].id)
            continue;
        struct keel_account account =
            keel_ledger_account(ledger, i, asked ? asked->mark.number : 0, process && process->bystander);
        account.rank = agent->board->first_rank + rank;
        if (account.group)
            keel_bytes_append(accounts, &account, sizeof account);
    }
}

/* `question` is NULL for the latest marks of all groups. */
static void take_own(struct keel_agent *agent, const struct keel_accounts *question,
                     struct keel_standing *standings, struct keel_bytes *accounts)
{
    keel_ranks_look(agent, true);
    for (int rank = 0; rank < agent->size; rank++) {
        standings[rank] = keel_standing_of(agent, rank);
        if (!question)
            take_accounts(agent, rank, NULL, accounts);
    }
    for (size_t i = 0; question && i < question->count; i++)
        if (keel_board_page(agent->board, question->items[i].rank))
            take_accounts(agent, question->items[i].rank - agent->board->first_rank, &question->items[i],
                          accounts);
}

static void ask_others(struct keel_survey *survey, struct keel_accounts question)
{
    struct keel_scene scene = keel_agent_scene(survey->agent);
    int places = scene.roster->places;
    struct keel_bytes *parts = keel_allocate((size_t)places, sizeof *parts);
    for (size_t i = 0; i < question.count; i++)
        keel_bytes_append(
            &parts[keel_node_of(keel_roster_first_ranks(scene.roster), places, question.items[i].rank)],
            &question.items[i], sizeof *question.items);
    for (int place = 0; place < places; place++) {
        const struct keel_seat *holder = keel_scene_holder(scene, place);
        if (holder && holder->member != survey->agent->member && (!question.count || parts[place].size)) {
            struct keel_blob *blob =
                question.count ? keel_blob_of(parts[place].data, parts[place].size) : NULL;
            keel_peers_send_to(
                survey->agent->peers, holder,
                (struct keel_packet){.type = KEEL_PACKET_SURVEY, .number = survey->id, .blob = blob});
            keel_blob_drop(blob);
            survey->unanswered++;
        }
        keel_bytes_free(&parts[place]);
    }
    free(parts);
}

static struct keel_survey *create(struct keel_agent *agent)
{
    int world = keel_roster_world(keel_agent_scene(agent).roster);
    struct keel_survey *survey = keel_allocate(1, sizeof *survey + (size_t)world * sizeof *survey->standings);
    *survey = (struct keel_survey){.next = agent->surveys,
                                   .agent = agent,
                                   .id = keel_random_id(),
                                   .timer = evtimer_new(agent->base, on_timer, survey),
                                   .world = world};
    return agent->surveys = survey;
}

static void begin(struct keel_survey *survey, struct keel_accounts question)
{
    struct keel_agent *agent = survey->agent;
    ask_others(survey, question);
    if (has_ranks(agent))
        take_own(agent, question.count ? &question : NULL, survey->standings + agent->board->first_rank,
                 &survey->accounts);
    if (survey->unanswered)
        keel_timer_set(survey->timer, TIME_TO_ANSWER);
    else
        finish(survey, survey->world);
}

void keel_survey(struct keel_agent *agent, keel_survey_done *done, void *context)
{
    struct keel_survey *survey = create(agent);
    survey->done = done;
    survey->context = context;
    begin(survey, (struct keel_accounts){0});
}

void keel_survey_accounts(struct keel_agent *agent, struct keel_accounts question,
                          keel_survey_of_accounts_done *done)
{
    struct keel_survey *survey = create(agent);
    survey->done_with_accounts = done;
    begin(survey, question);
}

static void answer(struct keel_agent *agent, const struct keel_packet *question)
{
    if (!has_ranks(agent))
        return;
    size_t size = (size_t)agent->size * sizeof(struct keel_standing);
    struct keel_standing *standings = keel_allocate(1, size);
    struct keel_accounts asked = {0};
    struct keel_bytes accounts = {0};
    if (question->blob)
        asked = accounts_in(question->blob->data, question->blob->size);
    take_own(agent, question->blob ? &asked : NULL, standings, &accounts);
    memcpy(keel_bytes_insert(&accounts, 0, size), standings, size);
    struct keel_blob *blob = keel_blob_of(accounts.data, accounts.size);
    keel_peers_send_to(agent->peers, &(struct keel_seat){.member = question->from, .node = question->node},
                       (struct keel_packet){.type = KEEL_PACKET_STANDINGS,
                                            .number = question->number,
                                            .more = (uint64_t)agent->board->node,
                                            .blob = blob});
    keel_blob_drop(blob);
    keel_bytes_free(&accounts);
    free(standings);
}

void keel_survey_on_packet(struct keel_agent *agent, const struct keel_packet *packet)
{
    struct keel_scene scene = keel_agent_scene(agent);
    const struct keel_roster *roster = scene.roster;
    struct keel_survey *survey = agent->surveys;
    if (packet->type == KEEL_PACKET_SURVEY) {
        answer(agent, packet);
        return;
    }
    while (survey && survey->id != packet->number)
        survey = survey->next;
    if (!survey || !roster || !packet->blob || packet->more >= (uint64_t)roster->places)
        return;
    /* The sender may number the places by another shape of the job. */
    const struct keel_seat *holder = keel_scene_holder(scene, (int)packet->more);
    if (!holder || holder->member != packet->from)
        return;
    const int32_t *first = keel_roster_first_ranks(roster) + packet->more;
    struct keel_standing *standings = survey->standings + first[0];
    size_t size = (size_t)(first[1] - first[0]) * sizeof *standings;
    if (packet->blob->size < size || first[1] > survey->world || standings->presence != KEEL_UNHEARD)
        return;
    memcpy(standings, packet->blob->data, size);
    struct keel_accounts accounts = accounts_in(packet->blob->data + size, packet->blob->size - size);
    for (size_t i = 0; i < accounts.count; i++)
        if (accounts.items[i].rank >= first[0] && accounts.items[i].rank < first[1])
            keel_bytes_append(&survey->accounts, &accounts.items[i], sizeof *accounts.items);
    if (--survey->unanswered == 0)
        finish(survey, survey->world);
}
