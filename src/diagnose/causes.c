/* Failures that a process reports of itself: which came first, what lies behind it, and whose it is. */
#include <signal.h>
#include <stdlib.h>

#include "base/util.h"
#include "diagnose/verdict.h"

enum { LONGEST_CHAIN = 6, LAST_FRAME = 5, REST_OF_MESSAGE = 3 /* lines */ };

static const struct keel_clue *root_of(const struct keel_verdict *verdict)
{
    return verdict->chain.at[verdict->chain.count - 1];
}

/* An exception that no rule knows takes its class from its words, from where it was raised, or from its
 * topic. */
static const struct keel_rule *classify(const struct keel_case *c, const struct keel_clue *error)
{
    const struct keel_clue *best = NULL;
    KEEL_EACH_CLUE (clue, c) {
        int64_t below = clue->line - error->line;
        if (clue->rule->role == ROLE_GUESS && clue->source == error->source &&
            clue->process == error->process && !(clue->flags & LINE_MILD) && below >= -LAST_FRAME &&
            below <= REST_OF_MESSAGE && (!best || llabs(below) < llabs(best->line - error->line)))
            best = clue;
    }
    const char *text = error->text + error->focus;
    struct keel_line line = {.start = text, .message = text, .end = text + strlen(text)};
    const struct keel_rule *rule = best ? best->rule : keel_rules_topic(c->rules, &line);
    return rule ? rule : error->rule;
}

void keel_verdict_root(const struct keel_case *c, struct keel_verdict *verdict, const struct keel_clue *clue)
{
    bool unknown_exception = clue->rule->role == ROLE_ERROR && !clue->rule->says;
    KEEL_PUSH(verdict->chain, clue);
    verdict->rule = unknown_exception ? classify(c, clue) : keel_meaning_of(c, clue);
    verdict->class = verdict->rule->class;
}

/* How much a clue says about why its process failed. */
static int depth_of(const struct keel_clue *clue)
{
    switch (keel_role_of(clue)) {
    case ROLE_ACCUSE:
        return clue->rule->firm ? 3 : 0;
    case ROLE_CAUSE:
    case ROLE_HINT:
    case ROLE_ENDING:
        return 3;
    case ROLE_ERROR:
        return 2;
    case ROLE_CRASH:
        return 1;
    default:
        return 0;
    }
}

/* A kill is most often a launcher's cleaning up, and a broken link most often a dead peer. */
static int doubt_of(const struct keel_clue *clue)
{
    return clue->number[F_SIGNAL] == SIGKILL ? 2 : clue->rule->blames == BLAMES_PEER;
}

/* Where PyTorch labels what ended a rank, an error with no label is a thread's or a helper's, or was caught.
 * It takes the lead later, if it is known to cause the other. */
static bool is_more_fatal(const struct keel_case *c, const struct keel_clue *a, const struct keel_clue *b)
{
    return keel_role_of(a) == ROLE_CAUSE && a->rule->blames == BLAMES_SELF && keel_role_of(b) != ROLE_CRASH &&
           b->process == KEEL_NONE && a->rule->class != b->rule->class &&
           keel_stream_of(c, a) == keel_stream_of(c, b) && keel_is_uncaught(a);
}

static bool is_better_root(const struct keel_case *c, const struct keel_clue *a, const struct keel_clue *b)
{
    if (is_more_fatal(c, a, b) || is_more_fatal(c, b, a))
        return is_more_fatal(c, a, b);
    /* Links break after a kill, so there the earlier of the two counts. */
    bool kill_and_link = doubt_of(a) + doubt_of(b) == 3;
    if (kill_and_link && (keel_precedes(c, a, b) || keel_precedes(c, b, a)))
        return keel_precedes(c, a, b);
    if (doubt_of(a) != doubt_of(b) &&
        (doubt_of(a) + doubt_of(b) > 1 || keel_stream_of(c, a) != keel_stream_of(c, b)))
        return doubt_of(a) < doubt_of(b);
    /* A launcher reports a death some time after it, so that order proves little. */
    if ((a->rule->role == ROLE_EXIT) != (b->rule->role == ROLE_EXIT) &&
        keel_stream_of(c, a) != keel_stream_of(c, b))
        return b->rule->role == ROLE_EXIT;
    if (keel_precedes(c, a, b) || keel_precedes(c, b, a))
        return keel_precedes(c, a, b);
    return depth_of(a) > depth_of(b);
}

/* Sends to a rank that has crashed fail while its core is still being written, and so before its launcher
 * tells. An abort or a kill may as well follow from them. */
static bool is_send_to_crashed(const struct keel_clue *clue, const struct keel_clue *death)
{
    int32_t signal = death->number[F_SIGNAL];
    return clue->rule->blames == BLAMES_PEER && death->rule->role == ROLE_EXIT &&
           keel_role_of(death) == ROLE_CRASH && signal != SIGABRT && signal != SIGKILL &&
           clue->process != death->process;
}

/* A rank that its launcher found dead by a signal, without a word, outranks another's unknown exception. */
static bool died_first(const struct keel_case *c, const struct keel_clue *death,
                       const struct keel_clue *error)
{
    if (!death || keel_role_of(death) != ROLE_CRASH || death->number[F_SIGNAL] == SIGABRT)
        return false;
    return (keel_role_of(error) == ROLE_ERROR || is_send_to_crashed(error, death)) &&
           keel_rank_of(c, death) != KEEL_NONE && death->process != error->process &&
           keel_stream_of(c, death) == keel_stream_of(c, error);
}

const struct keel_clue *keel_first_cause(const struct keel_case *c)
{
    const struct keel_clue *best = NULL, *first_exit = NULL;
    KEEL_EACH_CLUE (clue, c) {
        enum keel_role role = keel_role_of(clue);
        if (clue->standing != STANDING_LIVE || keel_is_system(clue))
            continue;
        if ((role == ROLE_EXIT || role == ROLE_CRASH) && clue->rule->role == ROLE_EXIT && !first_exit)
            first_exit = clue;
        if ((role == ROLE_CAUSE || role == ROLE_ERROR || role == ROLE_CRASH) &&
            (!best || is_better_root(c, clue, best)))
            best = clue;
    }
    return best && died_first(c, first_exit, best) ? first_exit : best;
}

/* ---- What lies behind it ---- */

/* The processes and hosts under suspicion. */
struct suspects {
    struct keel_map processes, hosts;
    bool has_system_log; /* of one of those hosts */
};

static void list_suspects(const struct keel_case *c, const struct keel_verdict *verdict,
                          struct suspects *suspects)
{
    int32_t host = keel_host_of(c, root_of(verdict));
    bool unplaced = false;
    KEEL_EACH (process, verdict->culprits) {
        *keel_map_at(&suspects->processes, (uint64_t)*process + 1) = true;
        if (c->processes.at[*process].host)
            *keel_map_at(&suspects->hosts, (uint64_t)c->processes.at[*process].host) = true;
        unplaced |= !c->processes.at[*process].host;
    }
    if (host && !unplaced && verdict->culprits.count == 0 && verdict->rule->blames == BLAMES_SELF &&
        !verdict->alike)
        *keel_map_at(&suspects->hosts, (uint64_t)host) = true;
    KEEL_EACH (process, c->processes) /* the other ranks' hosts are known not to be the suspects' */
        if (process->host && keel_map_get(&suspects->hosts, (uint64_t)process->host) == KEEL_NONE &&
            suspects->hosts.count)
            *keel_map_at(&suspects->hosts, (uint64_t)process->host) = false;
    KEEL_EACH_CLUE (clue, c)
        suspects->has_system_log |= (clue->flags & LINE_SYSTEM) && clue->word[W_HOST] &&
                                    keel_map_get(&suspects->hosts, (uint64_t)clue->word[W_HOST]) == true;
}

static bool is_suspect(const struct suspects *suspects, const struct keel_clue *clue)
{
    return clue->process >= 0 && keel_map_get(&suspects->processes, (uint64_t)clue->process + 1) == true;
}

/* The same failure, told better: by the same process, or by a line that names none. */
static bool tells_more(const struct keel_case *c, const struct suspects *suspects,
                       const struct keel_clue *clue, const struct keel_clue *root)
{
    enum keel_role role = keel_role_of(clue);
    if (depth_of(clue) <= depth_of(root) || root->rule->role == ROLE_GUESS || role == ROLE_HINT ||
        role == ROLE_ENDING || clue->standing == STANDING_STALE)
        return false;
    if (role == ROLE_ERROR && root->rule->role == ROLE_CRASH && keel_stands_above(c, root, clue))
        return false; /* a signal's handler aborts the job */
    if ((clue->rule->blames == BLAMES_PEER && keel_precedes(c, root, clue)) || is_send_to_crashed(clue, root))
        return false;
    /* An error that seemed survived is still the best account of a process that then exited. */
    bool exited =
        keel_role_of(root) == ROLE_EXIT && clue->standing == STANDING_OUTLIVED && !keel_is_system(clue);
    if (clue->standing != STANDING_LIVE && !exited)
        return false;
    if (is_suspect(suspects, clue))
        return root->number[F_SIGNAL] != SIGKILL || role == ROLE_CAUSE;
    bool unlabelled = keel_rank_of(c, clue) == KEEL_NONE || keel_rank_of(c, root) == KEEL_NONE;
    return unlabelled && !keel_is_system(clue) && (role == ROLE_CAUSE || exited) &&
           !(clue->flags & LINE_CANN) &&
           (keel_stream_of(c, clue) == keel_stream_of(c, root) || root->rule->role == ROLE_EXIT);
}

static bool explains(const struct keel_case *c, const struct keel_verdict *verdict,
                     const struct suspects *suspects, const struct keel_clue *clue)
{
    enum keel_role role = keel_role_of(clue), root_role = keel_role_of(root_of(verdict));
    bool lasting = clue->standing == STANDING_OUTLIVED && clue->rule->role == ROLE_HINT && clue->rule->firm;
    bool guess = clue->rule->role == ROLE_GUESS && role != ROLE_FACT;
    if ((role != ROLE_CAUSE && role != ROLE_HINT && !guess) || (clue->standing != STANDING_LIVE && !lasting))
        return false;
    const struct keel_rule *as_class = keel_rules_of_class(c->rules, verdict->class);
    if (!keel_rule_causes(c->rules, clue->rule, verdict->rule) &&
        (as_class->class == verdict->rule->class || !keel_rule_causes(c->rules, clue->rule, as_class)))
        return false;
    /* A wait may be caused anywhere; a crash only on its own host. */
    bool anywhere = root_role == ROLE_WAIT || root_role == ROLE_LOST || verdict->rule->blames == BLAMES_PEER;
    int32_t host = keel_host_of(c, clue);
    if (keel_is_system(clue) && !anywhere && keel_rank_of(c, clue) >= 0 && verdict->culprits.count)
        return is_suspect(suspects, clue);
    if (!(clue->flags & LINE_OWN_HOST) && keel_is_system(clue) && clue->source == root_of(verdict)->source)
        return true; /* two lines of one report */
    /* A rank in a container knows the container's name, and the kernel's log has the node's. */
    int32_t is_theirs = keel_map_get(&suspects->hosts, (uint64_t)host);
    bool may_hold_them =
        is_theirs == KEEL_NONE && !suspects->has_system_log && clue->rule->class == CLASS_HOST_OOM;
    return anywhere || !host || !suspects->hosts.count || is_theirs == true || may_hold_them;
}

static bool is_in_chain(const struct keel_verdict *verdict, const struct keel_clue *clue)
{
    KEEL_EACH (link, verdict->chain)
        if ((*link)->rule == clue->rule)
            return true;
    return false;
}

static const struct keel_clue *find_deeper(const struct keel_case *c, const struct keel_verdict *verdict)
{
    struct suspects suspects = {0};
    const struct keel_clue *best = NULL;
    int best_score = 0;
    list_suspects(c, verdict, &suspects);
    KEEL_EACH_CLUE (clue, c) {
        bool retells = tells_more(c, &suspects, clue, root_of(verdict));
        if ((!retells && !explains(c, verdict, &suspects, clue)) || is_in_chain(verdict, clue))
            continue;
        bool near = is_suspect(&suspects, clue) ||
                    keel_map_get(&suspects.hosts, (uint64_t)keel_host_of(c, clue)) == true;
        int firmness = keel_role_of(clue) == ROLE_CAUSE ? 2 : clue->rule->role != ROLE_GUESS;
        int score = 1 + 12 * retells + 4 * firmness + 2 * near + (clue->standing == STANDING_LIVE);
        if (score > best_score || (score == best_score && best && keel_precedes(c, clue, best))) {
            best = clue;
            best_score = score;
        }
    }
    keel_map_free(&suspects.processes);
    keel_map_free(&suspects.hosts);
    return best;
}

/* A host's trouble clears the suspects on other hosts. */
static void narrow_to_host(const struct keel_case *c, struct keel_verdict *verdict, int32_t host)
{
    size_t kept = 0;
    KEEL_EACH (process, verdict->culprits)
        if (!c->processes.at[*process].host || c->processes.at[*process].host == host)
            verdict->culprits.at[kept++] = *process;
    verdict->culprits.count = kept;
    verdict->grounds = kept ? verdict->grounds : NULL;
    verdict->hosts.count = 0;
    KEEL_PUSH(verdict->hosts, host);
}

/* A pod that ran out of memory often has a single rank. */
static void blame_only_rank(const struct keel_case *c, struct keel_verdict *verdict, int32_t host)
{
    int32_t only = KEEL_NONE;
    for (size_t i = 0; i < c->processes.count; i++)
        if (c->processes.at[i].host == host && c->processes.at[i].rank != KEEL_NONE)
            only = only == KEEL_NONE ? (int32_t)i : KEEL_AMBIGUOUS;
    if (only >= 0 && verdict->culprits.count == 0 && verdict->rule == keel_rules_find(c->rules, "k8s.oom"))
        KEEL_PUSH(verdict->culprits, only);
}

/* Keel names the rank that exited first. The others may have raised the very same error meanwhile. */
static bool raised_by_all(const struct keel_case *c, const struct keel_verdict *verdict)
{
    const struct keel_clue *root = root_of(verdict);
    enum keel_role role = keel_role_of(root);
    struct keel_map ranks = {0};
    if (verdict->chain.at[0]->rule != keel_rules_find(c->rules, "keel.fault.exited") || c->world < 2 ||
        (role != ROLE_CAUSE && role != ROLE_ERROR))
        return false;
    KEEL_EACH_CLUE (clue, c)
        if (clue->rule == root->rule && clue->standing == STANDING_LIVE && keel_rank_of(c, clue) >= 0 &&
            (role == ROLE_CAUSE || strcmp(clue->text + clue->focus, root->text + root->focus) == 0))
            *keel_map_at(&ranks, (uint64_t)keel_rank_of(c, clue) + 1) = true;
    bool all = ranks.count >= (size_t)c->world;
    keel_map_free(&ranks);
    return all;
}

void keel_deepen(struct keel_case *c, struct keel_verdict *verdict)
{
    for (const struct keel_clue *clue;
         verdict->chain.count < LONGEST_CHAIN && (clue = find_deeper(c, verdict));) {
        bool by_keel = verdict->chain.at[0]->flags & LINE_KEEL,
             hint = keel_role_of(clue) == ROLE_HINT || keel_role_of(clue) == ROLE_GUESS;
        bool was_killed = root_of(verdict)->number[F_SIGNAL] == SIGKILL && verdict->culprits.count == 1;
        bool speaks_for_itself = keel_rank_of(c, clue) != KEEL_NONE && !hint;
        keel_verdict_root(c, verdict, clue);
        if (by_keel)
            continue;
        if (speaks_for_itself || clue->rule->blames != BLAMES_SELF ||
            (!keel_is_system(clue) && !hint && !verdict->culprits.count && !verdict->alike))
            keel_blame_root(c, verdict);
        else if (keel_is_system(clue) && clue->word[W_HOST] && !was_killed)
            narrow_to_host(c, verdict, clue->word[W_HOST]);
    }
    if (raised_by_all(c, verdict)) {
        verdict->alike = true;
        verdict->culprits.count = verdict->hosts.count = 0;
    } else if (root_of(verdict)->word[W_HOST]) {
        blame_only_rank(c, verdict, root_of(verdict)->word[W_HOST]);
    }
}

/* ---- Whose it is ---- */

static void add_culprit(struct keel_verdict *verdict, struct keel_map *listed, int32_t process)
{
    if (process != KEEL_NONE && ++*keel_map_at(listed, (uint64_t)process + 1) == 0)
        KEEL_PUSH(verdict->culprits, process);
}

static bool is_like(const struct keel_case *c, const struct keel_clue *clue, const struct keel_clue *root)
{
    if (clue == root)
        return true;
    if (clue->standing != root->standing || keel_role_of(clue) != keel_role_of(root))
        return false;
    if (keel_role_of(root) == ROLE_EXIT && clue->number[F_LOCAL] >= 0) /* torchrun's line and its summary */
        return clue->number[F_STATUS] == root->number[F_STATUS];
    const struct keel_rule *a = keel_meaning_of(c, clue), *b = keel_meaning_of(c, root);
    if (keel_role_of(root) == ROLE_ERROR) /* the exception's type */
        return a == b && clue->word[W_TYPE] == root->word[W_TYPE];
    return a == b || (keel_role_of(root) == ROLE_CAUSE && a->class == b->class && a->blames == b->blames);
}

/* The end of a link that several others could not reach; else both ends of each. */
static void blame_link(struct keel_case *c, struct keel_verdict *verdict, struct keel_map *listed)
{
    const struct keel_clue *root = root_of(verdict);
    int32_t target = KEEL_NONE, address = root->word[W_PEER_ADDR];
    bool several_reporters = false;
    KEEL_EACH_CLUE (clue, c) {
        if (!is_like(c, clue, root))
            continue;
        int32_t peer = keel_peer_of(c, clue, 0);
        several_reporters |= clue->process != root->process;
        address = !clue->word[W_PEER_ADDR] || clue->word[W_PEER_ADDR] == address ? address : 0;
        if (peer == KEEL_NONE)
            continue;
        target = target == KEEL_NONE || target == peer ? peer : KEEL_AMBIGUOUS;
        add_culprit(verdict, listed, clue->process);
        add_culprit(verdict, listed, peer);
        if (clue->process != KEEL_NONE)
            KEEL_PUSH(verdict->waits, (struct keel_wait_edge){clue->process, peer});
    }
    if (target >= 0 && several_reporters) {
        verdict->culprits.count = 0;
        KEEL_PUSH(verdict->culprits, target);
        verdict->grounds = keel_rules_find(c->rules, "blame.common-target");
    } else if (target == KEEL_NONE && address) {
        KEEL_PUSH(verdict->hosts,
                  keel_host_of_address(c, address) ? keel_host_of_address(c, address) : address);
    }
}

/* An error without a label belongs to the process that the launcher then found dead. */
static void adopt(struct keel_case *c, struct keel_verdict *verdict, struct keel_map *listed, uint64_t lines)
{
    const struct keel_clue *root = root_of(verdict), *first = NULL;
    /* Open MPI shows only the first of several aborts, so one proves nothing if the error repeats. */
    const struct keel_rule *aborts = lines == 1 ? keel_rules_find(c->rules, "mpi.abort") : NULL;
    for (int pass = 0; pass < 3 && !first; pass++) { /* exits in this log, in any log, then other signs */
        KEEL_EACH_CLUE (clue, c) {
            bool ended = clue->rule->role == ROLE_EXIT && keel_tells_of_failure(clue) &&
                         (clue->number[F_SIGNAL] != SIGKILL || verdict->class == CLASS_HOST_OOM);
            bool sign = keel_role_of(clue) == ROLE_ECHO || clue->rule == aborts;
            int32_t host = keel_host_of(c, clue), root_host = keel_host_of(c, root);
            if (!(pass < 2 ? ended : sign) || keel_rank_of(c, clue) == KEEL_NONE ||
                c->processes.at[clue->process].gave_up || (host && root_host && host != root_host) ||
                (pass != 1 && keel_stream_of(c, clue) != keel_stream_of(c, root)))
                continue;
            if (!first || lines > 1 || (clue->source == first->source && clue->line == first->line))
                add_culprit(verdict, listed, clue->process);
            first = first ? first : clue;
        }
    }
    if (first)
        verdict->grounds = keel_rules_find(c->rules, "blame.exited");
    /* A device's number is the local rank, unless each rank sees only its own: then all say 0. */
    KEEL_EACH_CLUE (clue, c)
        if (c->world > 1 && (first ? lines > 1 && clue->number[F_DEVICE] > 0 : lines == 1) &&
            is_like(c, clue, root))
            add_culprit(verdict, listed, keel_process_of_local(c, clue, clue->number[F_DEVICE]));
}

bool keel_is_of_whole_job(enum keel_class class)
{
    return class == CLASS_BAD_CONFIG || class == CLASS_VERSION_MISMATCH || class == CLASS_LINK_SETUP;
}

/* torchrun lists the workers that had ended by the time it looked. Those with nothing else to their name,
 * in a job where nobody lost a peer, ended as the first did. */
static bool ended_with_the_first(const struct keel_process *process)
{
    const struct keel_clue *exit = process->exit;
    return exit && exit->number[F_LOCAL] >= 0 && exit->number[F_STATUS] > 0 && !process->stop &&
           !(process->last && keel_tells_of_failure(process->last));
}

/* Whether every rank printed the error, going by how often it stands there without a label. */
static bool printed_by_all(const struct keel_case *c, const struct keel_verdict *verdict, uint64_t lines)
{
    const struct keel_rule *chained = keel_rules_find(c->rules, "python.chained");
    uint64_t copies = 0;
    if (!strstr(root_of(verdict)->text, "Error") || verdict->class == CLASS_DEVICE_KERNEL_ERROR ||
        verdict->class == CLASS_FD_LIMIT || verdict->class == CLASS_SHM_EXHAUSTED) /* also by its helpers */
        return false;
    KEEL_EACH_CLUE (clue, c)
        copies += clue->rule == chained ? clue->count : 0;
    return c->world > 1 && lines >= (uint64_t)c->world + copies;
}

static bool all_fail_alike(const struct keel_case *c, const struct keel_verdict *verdict,
                           const struct keel_map *listed, uint64_t unlabelled_lines)
{
    bool has_first = false, others = false, others_waited = false, any_gave_up = false;
    size_t failed = 0;
    KEEL_EACH_CLUE (clue, c) {
        if ((clue->flags & LINE_OF_MANY) && is_like(c, clue, root_of(verdict)))
            return true;
        any_gave_up |= keel_role_of(clue) == ROLE_WAIT || keel_role_of(clue) == ROLE_LOST;
    }
    if (!any_gave_up && printed_by_all(c, verdict, unlabelled_lines))
        return true;
    bool raised = keel_role_of(root_of(verdict)) != ROLE_CRASH && !keel_is_system(root_of(verdict));
    for (size_t i = 0; i < c->processes.count; i++) {
        const struct keel_process *process = &c->processes.at[i];
        bool guilty = keel_map_get(listed, i + 1) != KEEL_NONE ||
                      (raised && !any_gave_up && ended_with_the_first(process));
        failed += guilty;
        has_first |= guilty && process->rank == 0;
        others |= !guilty && process->seen && process->rank != KEEL_NONE;
        others_waited |= !guilty && process->gave_up;
    }
    if (failed > 1 && has_first && !others)
        return true;
    bool several = unlabelled_lines > 1 || (has_first && (failed > 1 || verdict->class == CLASS_BAD_CONFIG));
    return several && keel_is_of_whole_job(verdict->class) && !others_waited;
}

void keel_blame_root(struct keel_case *c, struct keel_verdict *verdict)
{
    const struct keel_clue *root = root_of(verdict);
    struct keel_map listed = {0};
    uint64_t unlabelled_lines = 0;
    verdict->culprits.count = verdict->hosts.count = 0;
    verdict->grounds = NULL;
    verdict->alike = false;
    if (verdict->rule->blames == BLAMES_PEER)
        blame_link(c, verdict, &listed);
    KEEL_EACH_CLUE (clue, c) {
        if (verdict->rule->blames != BLAMES_SELF || !is_like(c, clue, root))
            continue;
        if (keel_rank_of(c, clue) != KEEL_NONE || (clue->process >= 0 && (clue->flags & LINE_CANN)))
            add_culprit(verdict, &listed, clue->process);
        else if (clue->rule == root->rule)
            unlabelled_lines += clue->count;
    }
    if (verdict->culprits.count > 0)
        unlabelled_lines = 0;
    else if (verdict->rule->blames == BLAMES_SELF && !keel_is_system(root) && root->rule->role != ROLE_EXIT)
        adopt(c, verdict, &listed, unlabelled_lines);
    if (verdict->rule->blames == BLAMES_SELF && all_fail_alike(c, verdict, &listed, unlabelled_lines)) {
        verdict->alike = true;
        verdict->culprits.count = 0;
        verdict->grounds = NULL;
    } else if (verdict->rule->blames == BLAMES_SELF && !verdict->culprits.count && keel_host_of(c, root)) {
        KEEL_PUSH(verdict->hosts, keel_host_of(c, root));
    }
    keel_map_free(&listed);
}
