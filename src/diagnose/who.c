#include "diagnose/who.h"

#include "base/util.h"

enum { USUAL_RANKS_PER_HOST = 8 };

/* Kinds of key, beside the numbers of enum keel_number. */
enum {
    KEY_ADDRESS = F_COUNT,
    KEY_SERVER_DEVICE,
    KEY_HOST_OF_ADDRESS,
    KEY_FIRST_RANK,
    KEY_LOWEST_RANK,
    KEY_HIGHEST_RANK,
    KEY_MOST_LOCAL,
    KEY_ONLY_MACHINE
};

/* A number such as a pid means something only within a scope. */
enum scope { SCOPE_MACHINE, SCOPE_STREAM, SCOPE_JOB, SCOPES };

static uint64_t key_of(int kind, uint64_t scope, int32_t value)
{
    return keel_mix(keel_mix((uint64_t)kind, scope), (uint64_t)value);
}

uint64_t keel_who_machine(const struct keel_case *c, const struct keel_clue *clue)
{
    if (clue->word[W_HOST])
        return key_of(0, 0, clue->word[W_HOST]);
    if (clue->number[F_TASK] >= 0)
        return key_of(1, 0, clue->number[F_TASK]);
    const struct keel_place *place = &c->places[clue->source];
    if (place->local >= 0 && place->series) /* a launcher's folder, with a log for each child */
        return key_of(5, place->series, 0);
    return (clue->flags & LINE_CANN) || place->local >= 0 ? key_of(2, 0, place->folder)
                                                          : key_of(3, 0, place->stream);
}

static uint64_t scope_of(const struct keel_case *c, const struct keel_clue *clue, enum scope scope)
{
    if (scope == SCOPE_MACHINE)
        return keel_who_machine(c, clue);
    return scope == SCOPE_STREAM ? key_of(4, 0, keel_stream_of(c, clue)) : 0;
}

int32_t keel_who_add(struct keel_case *c)
{
    KEEL_PUSH(
        c->processes,
        (struct keel_process){.rank = KEEL_NONE, .local = KEEL_NONE, .pid = KEEL_NONE, .device = KEEL_NONE});
    return (int32_t)c->processes.count - 1;
}

bool keel_who_has_rank(const struct keel_case *c, int32_t rank)
{
    return keel_map_get(&c->who, key_of(F_RANK, 0, rank)) >= 0;
}

void keel_who_set_rank(struct keel_case *c, int32_t process, int32_t rank)
{
    c->processes.at[process].rank = rank;
    c->world = KEEL_GREATER(c->world, rank + 1);
    if (!keel_who_has_rank(c, rank))
        *keel_map_at(&c->who, key_of(F_RANK, 0, rank)) = process;
}

int32_t keel_process_of_rank(struct keel_case *c, int32_t rank)
{
    if (rank < 0 || rank >= KEEL_MOST_RANKS)
        return KEEL_NONE;
    if (!keel_who_has_rank(c, rank))
        keel_who_set_rank(c, keel_who_add(c), rank);
    return keel_map_get(&c->who, key_of(F_RANK, 0, rank));
}

static bool could_be(const struct keel_clue *clue, const struct keel_process *process)
{
    int32_t pid = clue->number[F_PID];
    if (clue->word[W_HOST] && process->host && clue->word[W_HOST] != process->host)
        return false;
    bool names_child = clue->rule->role == ROLE_EXIT || clue->rule->role == ROLE_STOP;
    return !names_child || pid == KEEL_NONE || process->pid == KEEL_NONE || pid == process->pid;
}

int32_t keel_who_find_by(const struct keel_case *c, const struct keel_clue *clue, enum keel_number field)
{
    /* Every host has a device 0, but two processes rarely have one pid. */
    bool everywhere = field == F_PID ? !(clue->flags & LINE_CANN)
                                     : keel_is_system(clue) || keel_map_get(&c->who, KEY_ONLY_MACHINE) >= 0;
    enum scope widest = everywhere ? SCOPE_JOB : clue->number[F_TASK] >= 0 ? SCOPE_MACHINE : SCOPE_STREAM;
    for (enum scope scope = 0; scope <= widest && clue->number[field] != KEEL_NONE; scope++) {
        int32_t process = keel_map_get(&c->who, key_of(field, scope_of(c, clue, scope), clue->number[field]));
        if (process >= 0 && could_be(clue, &c->processes.at[process]))
            return process;
    }
    return KEEL_NONE;
}

static const enum keel_number identifiers[] = {F_PID, F_LOCAL, F_BUS, F_DEVICE};

int32_t keel_who_find(const struct keel_case *c, const struct keel_clue *clue)
{
    int32_t process = KEEL_NONE;
    for (size_t i = 0; i < KEEL_COUNT_OF(identifiers) && process == KEEL_NONE; i++)
        process = keel_who_find_by(c, clue, identifiers[i]);
    if (process == KEEL_NONE && clue->word[W_ADDR] && !(clue->flags & LINE_CANN))
        process = keel_map_get(&c->who, key_of(KEY_ADDRESS, 0, clue->word[W_ADDR]));
    return KEEL_GREATER(process, KEEL_NONE);
}

static void learn_addresses(struct keel_case *c, const struct keel_clue *clue, int32_t process)
{
    int32_t device = clue->number[F_DEVICE] >= 0 ? clue->number[F_DEVICE] : c->processes.at[process].device;
    if (clue->word[W_ADDR]) {
        keel_map_agree(&c->who, key_of(KEY_ADDRESS, keel_who_machine(c, clue), clue->word[W_ADDR]), process);
        keel_map_agree(&c->who, key_of(KEY_ADDRESS, 0, clue->word[W_ADDR]), process);
    }
    if (clue->word[W_SERVER] && device >= 0)
        keel_map_agree(&c->who, key_of(KEY_SERVER_DEVICE, (uint64_t)clue->word[W_SERVER], device), process);
    if (clue->word[W_GROUP] && clue->number[F_MEMBER] >= 0)
        keel_map_agree(&c->who, key_of(F_MEMBER, (uint64_t)clue->word[W_GROUP], clue->number[F_MEMBER]),
                       process);
}

void keel_who_assign(struct keel_case *c, struct keel_clue *clue, int32_t process)
{
    if ((clue->process = process) == KEEL_NONE || keel_is_system(clue))
        return;
    struct keel_process *p = &c->processes.at[process];
    int32_t *known[] = {&p->pid, &p->local, NULL, &p->device};
    p->seen = true;
    p->cann |= (clue->flags & LINE_CANN) != 0;
    bool moves = (clue->flags & LINE_KEEL) && clue->word[W_HOST]; /* Keel may start a rank on another node */
    p->host = p->host && !moves ? p->host : clue->word[W_HOST];
    for (size_t i = 0; i < KEEL_COUNT_OF(identifiers); i++) {
        int32_t value = clue->number[identifiers[i]];
        if (value == KEEL_NONE)
            continue;
        if (known[i] && *known[i] == KEEL_NONE)
            *known[i] = value;
        for (enum scope scope = 0; scope < SCOPES; scope++)
            if (scope != SCOPE_STREAM || !(clue->flags & LINE_CANN))
                keel_map_agree(&c->who, key_of(identifiers[i], scope_of(c, clue, scope), value), process);
    }
    learn_addresses(c, clue, process);
}

static void raise_to(struct keel_case *c, uint64_t key, int32_t value)
{
    int32_t *most = keel_map_at(&c->who, key);
    *most = KEEL_GREATER(*most, value);
}

void keel_who_survey_machines(struct keel_case *c)
{
    KEEL_EACH_CLUE (clue, c) {
        uint64_t machine = keel_who_machine(c, clue);
        int32_t rank = keel_rank_of(c, clue), host = keel_host_of(c, clue);
        for (enum keel_word w = W_ADDR; w <= W_SERVER; w++)
            if (clue->word[w] && host)
                keel_map_agree(&c->who, key_of(KEY_HOST_OF_ADDRESS, 0, clue->word[w]), host);
        if (keel_is_system(clue))
            continue;
        if (clue->number[F_LOCAL] >= 0 || (rank >= 0 && host))
            keel_map_agree(&c->who, KEY_ONLY_MACHINE, (int32_t)(machine >> 40));
        raise_to(c, KEY_MOST_LOCAL, clue->number[F_LOCAL]);
        if (rank == KEEL_NONE)
            continue;
        int32_t local = c->processes.at[clue->process].local;
        if (local >= 0 && local <= rank)
            keel_map_agree(&c->who, key_of(KEY_FIRST_RANK, machine, 0), rank - local);
        raise_to(c, key_of(KEY_HIGHEST_RANK, machine, 0), rank);
        raise_to(c, key_of(KEY_LOWEST_RANK, machine, 0), KEEL_MOST_RANKS - rank);
    }
}

/* Launchers number a machine's ranks in a row, and give every machine as many. */
static int32_t first_rank_of(const struct keel_case *c, uint64_t machine)
{
    int32_t first = keel_map_get(&c->who, key_of(KEY_FIRST_RANK, machine, 0));
    int32_t highest = keel_map_get(&c->who, key_of(KEY_HIGHEST_RANK, machine, 0));
    int32_t each = keel_map_get(&c->who, KEY_MOST_LOCAL) + 1;
    if (first != KEEL_NONE)
        return first;
    if (highest == KEEL_NONE) /* with no word of another machine, this one starts at 0 */
        return keel_map_get(&c->who, KEY_ONLY_MACHINE) == KEEL_AMBIGUOUS ? KEEL_NONE : 0;
    int32_t lowest = KEEL_MOST_RANKS - keel_map_get(&c->who, key_of(KEY_LOWEST_RANK, machine, 0));
    if (each < 2 || lowest / each != highest / each)
        each = USUAL_RANKS_PER_HOST;
    return lowest / each == highest / each ? lowest - lowest % each : KEEL_NONE;
}

int32_t keel_process_of_local(struct keel_case *c, const struct keel_clue *clue, int32_t local)
{
    uint64_t machine = keel_who_machine(c, clue);
    bool has_ranks = keel_map_get(&c->who, key_of(KEY_HIGHEST_RANK, machine, 0)) != KEEL_NONE;
    int32_t first = first_rank_of(c, machine);
    if (first < 0 || local < 0 || local >= KEEL_MOST_RANKS || (keel_is_system(clue) && !has_ranks))
        return KEEL_NONE;
    if (keel_is_system(clue) && first + local >= c->world) /* a device that the job did not use */
        return KEEL_NONE;
    int32_t process = keel_process_of_rank(c, first + local);
    const struct keel_process *p = process >= 0 ? &c->processes.at[process] : NULL;
    bool has_other_device = p && keel_is_system(clue) && p->cann && p->device >= 0;
    return p && could_be(clue, p) && !has_other_device ? process : KEEL_NONE;
}

static int32_t peer_by_address(const struct keel_case *c, const struct keel_clue *clue)
{
    int32_t address = clue->word[W_PEER_ADDR], device = clue->number[F_PEER_DEVICE];
    uint64_t machine = keel_who_machine(c, clue);
    if (device >= 0) {
        int32_t process = address
                              ? keel_map_get(&c->who, key_of(KEY_SERVER_DEVICE, (uint64_t)address, device))
                              : keel_map_get(&c->who, key_of(F_DEVICE, machine, device));
        return KEEL_GREATER(process, KEEL_NONE);
    }
    /* A virtual port's address is valid only inside its server. */
    int32_t near = keel_map_get(&c->who, key_of(KEY_ADDRESS, machine, address));
    int32_t process = near >= 0 ? near : keel_map_get(&c->who, key_of(KEY_ADDRESS, 0, address));
    return KEEL_GREATER(process, KEEL_NONE);
}

int32_t keel_peer_of(struct keel_case *c, const struct keel_clue *clue, int32_t group)
{
    int32_t process = peer_by_address(c, clue), peer = clue->number[F_PEER], member = clue->number[F_MEMBER];
    if (process != KEEL_NONE || peer == KEEL_NONE)
        return process;
    group = clue->word[W_GROUP] ? clue->word[W_GROUP] : group;
    if ((process = keel_map_get(&c->who, key_of(F_MEMBER, (uint64_t)group, peer))) >= 0)
        return process;
    bool in_subgroup = member >= 0 && keel_rank_of(c, clue) >= 0 && member != keel_rank_of(c, clue);
    return in_subgroup || (c->sized && peer >= c->world) ? KEEL_NONE : keel_process_of_rank(c, peer);
}

int32_t keel_host_of_address(const struct keel_case *c, int32_t address)
{
    int32_t host = keel_map_get(&c->who, key_of(KEY_HOST_OF_ADDRESS, 0, address));
    return KEEL_GREATER(host, 0);
}
