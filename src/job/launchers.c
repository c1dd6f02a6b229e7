#include "job/launchers.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/quantity.h"
#include "base/settings.h"
#include "base/text.h"
#include "base/util.h"
#include "job/ancestry.h"

struct launcher {
    const char *present, *rank, *world; /* variables */
    const char *parent;                 /* in the name of the process that starts ranks on a node */
    const char *marks[4];               /* variables that it sets, and that its own process lacks */
    const char *identity[6];            /* variables that tell its jobs and their nodes apart */
    int (*place)(struct keel_placement *placement, const struct keel_ancestor *origin,
                 struct keel_error *err);
};

static const char *text_of(const char *variable)
{
    const char *text = getenv(variable);
    return text ? text : "";
}

static int64_t number_or(const char *variable, int64_t otherwise)
{
    int64_t number;
    return keel_quantity_parse(text_of(variable), keel_no_units, &number) ? number : otherwise;
}

static int read_number(const char *variable, int least, int most, int *number, struct keel_error *err)
{
    int64_t value = number_or(variable, -1);
    if (!*text_of(variable))
        return keel_fail(err, KEEL_EINVAL,
                         "this process is one of a job's ranks, but %s is not set; set it, or use `keel run`",
                         variable);
    if (value < least || value > most)
        return keel_fail(err, KEEL_EINVAL, "%s is \"%s\", but must be a whole number from %d to %d", variable,
                         text_of(variable), least, most);
    *number = (int)value;
    return KEEL_OK;
}

static int read_local(struct keel_placement *p, const char *size, const char *rank, struct keel_error *err)
{
    int rc = read_number(size, 1, KEEL_LESSER(p->world, KEEL_MAX_LOCAL_RANKS), &p->local_size, err);
    return rc == KEEL_OK ? read_number(rank, 0, p->local_size - 1, &p->local_rank, err) : rc;
}

static int refuse_scattered(const char *cure, struct keel_error *err)
{
    return keel_fail(err, KEEL_EINVAL, "Keel needs each node's ranks to be consecutive; %s", cure);
}

/* For launchers that say nothing of the other nodes. */
static int spread_evenly(struct keel_placement *p, const char *cure, struct keel_error *err)
{
    if (p->world % p->local_size != 0 || p->rank % p->local_size != p->local_rank)
        return keel_fail(err, KEEL_EINVAL,
                         "rank %d of %d is number %d of the %d on its node, but Keel needs equally many "
                         "consecutive ranks on each node here; %s",
                         p->rank, p->world, p->local_rank, p->local_size, cure);
    p->node = p->rank / p->local_size;
    p->nodes = p->world / p->local_size;
    return KEEL_OK;
}

static bool knows_master(void)
{
    return *text_of("MASTER_ADDR") || *text_of("KEEL_MASTER_ADDR");
}

static int require_master(const struct keel_placement *p, struct keel_error *err)
{
    if (p->nodes == 1 || knows_master())
        return KEEL_OK;
    return keel_fail(err, KEEL_EINVAL,
                     "the job has %d nodes: set MASTER_ADDR on all ranks to the host of rank 0", p->nodes);
}

static int read_groups(struct keel_placement *p, struct keel_error *err)
{
    int rc = read_number("GROUP_WORLD_SIZE", 1, KEEL_LESSER(p->world, KEEL_MAX_NODES), &p->nodes, err);
    return rc == KEEL_OK ? read_number("GROUP_RANK", 0, p->nodes - 1, &p->node, err) : rc;
}

static void identify_by_process(struct keel_placement *p, const struct keel_ancestor *origin)
{
    keel_append(p->identity, sizeof p->identity, "%d@%ld", (int)origin->pid, origin->started);
}

/* torchrun may move MASTER_PORT at a restart, and most runs are named "none". Its process stays. */
static int place_torchrun(struct keel_placement *p, const struct keel_ancestor *origin,
                          struct keel_error *err)
{
    int rc = read_local(p, "LOCAL_WORLD_SIZE", "LOCAL_RANK", err);
    identify_by_process(p, origin);
    snprintf(p->run, sizeof p->run, "%s", text_of("TORCHELASTIC_RUN_ID"));
    if ((p->counts_restarts = number_or("TORCHELASTIC_MAX_RESTARTS", 0) > 0))
        p->restarter = origin->pid;
    return rc == KEEL_OK ? read_groups(p, err) : rc;
}

/* Ranks that are not known to share a machine are each a node, which is right wherever they are. */
static int place_by_hand(struct keel_placement *p, const struct keel_ancestor *origin, struct keel_error *err)
{
    (void)origin;
    const char *master = text_of("MASTER_ADDR");
    bool is_local =
        strncmp(master, "127.", 4) == 0 || strcmp(master, "localhost") == 0 || strcmp(master, "::1") == 0;
    int port, rc = read_number("MASTER_PORT", 1, UINT16_MAX, &port, err);
    if (rc != KEEL_OK)
        return rc;
    if (!*master)
        return keel_fail(err, KEEL_EINVAL, "WORLD_SIZE is %d: set MASTER_ADDR to the host of rank 0",
                         p->world);
    p->launcher = p->restarter = 0;
    p->local_size = is_local ? p->world : 1;
    p->local_rank = is_local ? p->rank : 0;
    if (*text_of("LOCAL_WORLD_SIZE") &&
        (rc = read_local(p, "LOCAL_WORLD_SIZE", "LOCAL_RANK", err)) != KEEL_OK)
        return rc;
    rc = *text_of("GROUP_WORLD_SIZE") && *text_of("LOCAL_WORLD_SIZE")
             ? read_groups(p, err)
             : spread_evenly(p, "or else set GROUP_RANK and GROUP_WORLD_SIZE", err);
    keel_append(p->identity, sizeof p->identity, "node %d", p->node);
    return rc;
}

/* Find this node in a list such as "4(x2),3". Returns how many tasks the nodes before it have, or -1. */
static int64_t count_tasks(struct keel_placement *p, const char *list)
{
    int64_t before = 0, node = p->node;
    for (int64_t tasks, times; keel_scan_digits(&list, &tasks) && tasks <= KEEL_MAX_LOCAL_RANKS;) {
        times = 1;
        if (strncmp(list, "(x", 2) == 0 && (list += 2, !keel_scan_digits(&list, &times) || *list++ != ')'))
            break;
        before += tasks * KEEL_LESSER(times, node);
        if ((node -= times) < 0) {
            p->local_size = (int)tasks;
            return before;
        }
        list += *list == ',';
    }
    return -1;
}

/* Whether a list of a node's tasks such as "4,5,6" counts up from `first`. */
static bool counts_up(const char *list, int64_t first)
{
    for (int64_t task; keel_scan_digits(&list, &task); list += *list == ',')
        if (task != first++)
            return false;
    return true;
}

static int place_slurm(struct keel_placement *p, const struct keel_ancestor *origin, struct keel_error *err)
{
    (void)origin;
    const char *tasks = text_of("SLURM_STEP_TASKS_PER_NODE");
    int rc = read_number("SLURM_STEP_NUM_NODES", 1, KEEL_MAX_NODES, &p->nodes, err);
    if (rc != KEEL_OK || (rc = read_number("SLURM_NODEID", 0, p->nodes - 1, &p->node, err)) != KEEL_OK)
        return rc;
    int64_t first = count_tasks(p, tasks);
    if (first < 0)
        return keel_fail(err, KEEL_EINVAL, "cannot find node %d in SLURM_STEP_TASKS_PER_NODE \"%s\"", p->node,
                         tasks);
    if ((rc = read_number("SLURM_LOCALID", 0, p->local_size - 1, &p->local_rank, err)) != KEEL_OK)
        return rc;
    p->in_slurm = true;
    if (p->rank != first + p->local_rank || !counts_up(text_of("SLURM_GTIDS"), first))
        return refuse_scattered("give srun --distribution=block", err);
    return KEEL_OK;
}

/* Jobs that share node 0's machine most likely get different ports. */
static int place_open_mpi(struct keel_placement *p, const struct keel_ancestor *origin,
                          struct keel_error *err)
{
    (void)origin;
    struct keel_error why;
    int rc = read_local(p, "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", err);
    if (rc != KEEL_OK || p->local_size == p->world)
        return rc;
    snprintf(p->run, sizeof p->run, "%s", text_of("PMIX_NAMESPACE"));
    if (!*text_of("MASTER_PORT") && !*text_of("KEEL_MASTER_PORT"))
        p->port = keel_port_of_job(XXH3_64bits(p->run, strlen(p->run)));
    if (knows_master())
        return spread_evenly(p, "give mpirun --map-by ppr:N:node, or leave MASTER_ADDR unset", err);
    if ((rc = keel_pmix_place(p, &why)) == KEEL_OK)
        return rc;
    if (rc == KEEL_EMISMATCH)
        return refuse_scattered("give mpirun --rank-by slot", err);
    return keel_fail(err, KEEL_EINVAL, "%s; give mpirun -x MASTER_ADDR=HOST, with the host of rank 0",
                     why.text);
}

static int place_mpich(struct keel_placement *p, const struct keel_ancestor *origin, struct keel_error *err)
{
    int rc = read_local(p, "MPI_LOCALNRANKS", "MPI_LOCALRANKID", err);
    identify_by_process(p, origin);
    if (rc == KEEL_OK)
        rc = spread_evenly(p, "give mpirun -ppn N", err);
    return rc == KEEL_OK ? require_master(p, err) : rc;
}

/* clang-format off */
static const struct launcher launchers[] = {
    {"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "torchrun",
     {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}, {"TORCHELASTIC_RUN_ID"}, place_torchrun},
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "orted",
     {"OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE"}, {"PMIX_NAMESPACE", "PMIX_SERVER_URI2"}, place_open_mpi},
    {"MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "hydra_pmi_proxy",
     {"MPI_LOCALRANKID", "PMI_RANK"}, {NULL}, place_mpich},
    {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "slurmstepd",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"},
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID", "SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_PORT"},
     place_slurm},
};
static const struct launcher by_hand =
    {"WORLD_SIZE", "RANK", "WORLD_SIZE", "",
     {"RANK", "WORLD_SIZE"}, {"MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"}, place_by_hand};
/* clang-format on */

struct sighting {
    const struct launcher *launcher; /* or NULL */
    struct keel_ancestor origin;
};

/* A batch script has the variables of the step, if any, from which it was submitted. */
static struct sighting sight(const struct launcher *launcher)
{
    if (!*text_of(launcher->present))
        return (struct sighting){0};
    struct keel_ancestor origin = keel_ancestor_without(launcher->marks);
    bool is_batch = launcher->place == place_slurm && strstr(origin.name, ".batch]");
    return (struct sighting){is_batch ? NULL : launcher, origin};
}

/* A daemon hands on an outer launcher's variables together with its own, and has neither itself. */
static bool is_nearer(const struct sighting *one, const struct sighting *other)
{
    if (!one->launcher || !other->launcher)
        return one->launcher;
    return one->origin.depth < other->origin.depth ||
           (one->origin.depth == other->origin.depth && strstr(one->origin.name, one->launcher->parent));
}

/* Many scripts copy their launcher's numbers into RANK and WORLD_SIZE. The launcher knows more. */
static bool overrules(const struct sighting *hand, const struct sighting *found)
{
    if (!hand->launcher || !found->launcher)
        return hand->launcher;
    int64_t world = number_or(found->launcher->world, -1);
    return number_or("WORLD_SIZE", -1) != world &&
           hand->origin.depth < found->origin.depth + (world == 1 ? 1 : 0);
}

/* A lone rank needs an agent only if it may be started again. */
static struct sighting find_launcher(void)
{
    struct sighting found = {0}, hand = sight(&by_hand);
    for (size_t i = 0; i < KEEL_COUNT_OF(launchers); i++) {
        struct sighting next = sight(&launchers[i]);
        if (is_nearer(&next, &found))
            found = next;
    }
    if (overrules(&hand, &found))
        found = hand;
    if (found.launcher && found.launcher->place != place_torchrun &&
        number_or(found.launcher->world, -1) == 1)
        found.launcher = NULL;
    return found;
}

bool keel_launcher_is_present(void)
{
    return find_launcher().launcher;
}

int keel_launcher_place(struct keel_placement *p, struct keel_error *err)
{
    struct sighting found = find_launcher();
    const struct launcher *launcher = found.launcher;
    if (!launcher)
        return keel_fail(err, KEEL_EINVAL, "no launcher has started this process");
    *p = (struct keel_placement){.nodes = 1, .launcher = found.origin.pid, .restarter = found.origin.child};
    for (const char *const *variable = launcher->identity; *variable; variable++)
        keel_append(p->identity, sizeof p->identity, "%s=%s ", *variable, text_of(*variable));
    int rc = read_number(launcher->world, 1, INT_MAX, &p->world, err);
    if (rc == KEEL_OK)
        rc = read_number(launcher->rank, 0, p->world - 1, &p->rank, err);
    return rc == KEEL_OK ? launcher->place(p, &found.origin, err) : rc;
}
