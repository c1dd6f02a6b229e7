/* What the ranks and their server are told of the job. */
#include "agent/hosting_internal.h"

#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/text.h"

static bool begins_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Those of srun and of either mpirun. Ranks that kept them would join the job that the agents are. */
static bool is_a_launchers(const char *variable, bool under_mpirun)
{
    static const char *const always[] = {"PMI_FD=",
                                         "PMI_PORT=",
                                         "PMI_ID=",
                                         "PMI_RANK=",
                                         "PMI_SIZE=",
                                         "PMI_JOBID=",
                                         "PMI_SPAWNED=",
                                         "MPI_LOCALNRANKS=",
                                         "MPI_LOCALRANKID=",
                                         "PMIX_NAMESPACE=",
                                         "PMIX_RANK=",
                                         "PMIX_ID=",
                                         "PMIX_SERVER_",
                                         "PMIX_SYSTEM_TMPDIR=",
                                         "PMIX_DSTORE_",
                                         "PMIX_GDS_MODULE=",
                                         "PMIX_PTL_MODULE=",
                                         "PMIX_SECURITY_MODE=",
                                         "PMIX_BFROP_BUFFER_TYPE=",
                                         "PMIX_HOSTNAME=",
                                         "PMIX_VERSION=",
                                         "PMIX_LAUNCHER_",
                                         "PMIX_KEEPALIVE_PIPE="};
    static const char *const of_mpirun[] = {"OMPI_COMM_WORLD_",
                                            "OMPI_MCA_orte_",
                                            "OMPI_MCA_ess",
                                            "OMPI_MCA_pmix=",
                                            "OMPI_MCA_mpi_oversubscribe=",
                                            "OMPI_APP_CTX_NUM_PROCS=",
                                            "OMPI_UNIVERSE_SIZE=",
                                            "OMPI_FILE_LOCATION="};
    for (size_t i = 0; i < KEEL_COUNT_OF(always); i++)
        if (begins_with(variable, always[i]))
            return true;
    for (size_t i = 0; under_mpirun && i < KEEL_COUNT_OF(of_mpirun); i++)
        if (begins_with(variable, of_mpirun[i]))
            return true;
    return false;
}

void keel_hosting_drop_inherited(void)
{
    bool under_mpirun = getenv("OMPI_COMM_WORLD_SIZE");
    char **kept = environ;
    for (char **variable = environ; *variable; variable++)
        if (!is_a_launchers(*variable, under_mpirun))
            *kept++ = *variable;
    *kept = NULL;
}

static const char *host_of(struct keel_scene scene, int place)
{
    const struct keel_seat *holder = keel_scene_holder(scene, place);
    return holder ? holder->host : "vacant";
}

/* PMIx takes nodes of one name for one node. */
static void name_node(char name[96], struct keel_scene scene, int place, bool host_is_taken)
{
    snprintf(name, 96, host_is_taken ? "%s-node%d" : "%s", host_of(scene, place), place);
}

static void look_at_hosts(struct keel_agent *agent)
{
    struct keel_door *door = &agent->hosting->door;
    struct keel_scene scene = keel_agent_scene(agent);
    int own = agent->board->node, neighbours = 0;
    bool is_taken = false;
    cpu_set_t processors;
    for (int place = 0; place < scene.roster->places; place++) {
        if (strcmp(host_of(scene, place), host_of(scene, own)) != 0)
            continue;
        is_taken |= place < own;
        neighbours +=
            keel_roster_first_ranks(scene.roster)[place + 1] - keel_roster_first_ranks(scene.roster)[place];
    }
    name_node(door->name, scene, own, is_taken);
    door->shares_host = neighbours > agent->size;
    door->all_on_loopback = door->shares_host && begins_with(agent->board->address, "127.");
    door->crowded =
        sched_getaffinity(0, sizeof processors, &processors) == 0 && neighbours > CPU_COUNT(&processors);
}

static int name_folder(struct keel_agent *agent, struct keel_error *err)
{
    struct keel_door *door = &agent->hosting->door;
    const char *base = agent->config->mpi.cli_tmp_dir_base, *usual = getenv("TMPDIR");
    char here[PATH_MAX] = "";
    if (!*base)
        base = usual && *usual == '/' && strlen(usual) < sizeof door->folder / 2 ? usual : "/tmp";
    if (*base != '/' && getcwd(here, sizeof here - 1))
        keel_append(here, sizeof here, "/");
    int length = snprintf(door->folder, sizeof door->folder, "%s%s/keel-mpi-%s-%016" PRIx64, here, base,
                          agent->host, keel_random_id());
    if (length < (int)sizeof door->folder && !strchr(door->folder, '\n'))
        return KEEL_OK;
    return keel_fail(err, KEEL_EINVAL,
                     "the path of PMIxCliTmpDirBase is too long, or has a line break: %.80s", base);
}

/* The founder's id is known to the agents only, so other users cannot guess the namespace. */
int keel_hosting_describe_start(struct keel_agent *agent, struct keel_error *err)
{
    struct keel_door *door = &agent->hosting->door;
    uint64_t founder = keel_agent_scene(agent).roster->seats[0].member;
    snprintf(door->namespace, sizeof door->namespace, "keel-%s-%" PRIu32 "-%016" PRIx64, agent->job_id,
             agent->course.starts,
             (uint64_t)XXH3_64bits_withSeed(&founder, sizeof founder, agent->course.starts));
    door->first_id = 1 + (int)(keel_random_id() % (INT32_MAX - KEEL_MAX_LOCAL_RANKS));
    look_at_hosts(agent);
    return name_folder(agent, err);
}

json_t *keel_hosting_describe_job(const struct keel_agent *agent)
{
    const struct keel_door *door = &agent->hosting->door;
    struct keel_scene scene = keel_agent_scene(agent);
    json_t *first_ranks = json_array(), *hosts = json_array(), *names = json_array(), *taken = json_object();
    char name[96];
    for (int place = 0; place <= scene.roster->places; place++)
        json_array_append_new(first_ranks, json_integer(keel_roster_first_ranks(scene.roster)[place]));
    for (int place = 0; place < scene.roster->places; place++) {
        name_node(name, scene, place, json_object_get(taken, host_of(scene, place)));
        json_object_set_new_nocheck(taken, host_of(scene, place), json_true());
        json_array_append_new(hosts, keel_json_text(host_of(scene, place)));
        json_array_append_new(names, keel_json_text(place == agent->board->node ? door->name : name));
    }
    json_decref(taken);
    return json_pack("{s:s, s:s, s:i, s:i, s:o, s:o, s:o}", "namespace", door->namespace, "folder",
                     door->folder, "first_id", door->first_id, "place", agent->board->node, "first_ranks",
                     first_ranks, "hosts", hosts, "names", names);
}

static bool is_set(const struct keel_agent *agent, const char *name)
{
    for (const char *item = agent->config->mpi.env; *(item += strspn(item, "; \t"));) {
        if (begins_with(item, name) && item[strlen(name)] == '=')
            return true;
        item += strcspn(item, ";");
    }
    return getenv(name);
}

/* Open MPI 4 asks PMIx only if it has not taken itself for a singleton, as its other "schizo" components do
 * outside mpirun and srun. The rest is what mpirun would see to. */
static void add_defaults(const struct keel_agent *agent, char *text, size_t size)
{
    const struct keel_door *door = &agent->hosting->door;
    const struct {
        const char *name, *value;
    } defaults[] = {
        /* Newer releases of MPICH refuse to choose between two protocols. */
        {"MPIR_CVAR_PMI_VERSION", "1"},
        {"OMPI_MCA_ess_base_stream_buffering", "1"},
        {"OMPI_MCA_ompi_stream_buffering", "1"},
        {"OMPI_MCA_mpi_oversubscribe", door->crowded ? "1" : NULL},
        /* Its segments are named by host and local rank. */
        {"OMPI_MCA_btl_vader_backing_directory", door->shares_host ? door->folder : NULL},
        {"OMPI_MCA_btl_tcp_if_include",
         door->all_on_loopback && !is_set(agent, "OMPI_MCA_btl_tcp_if_exclude") ? "lo" : NULL},
    };
    keel_append(text, size, "OMPI_MCA_schizo=ompi\n");
    for (size_t i = 0; i < KEEL_COUNT_OF(defaults); i++)
        if (defaults[i].value && !is_set(agent, defaults[i].name))
            keel_append(text, size, "%s=%s\n", defaults[i].name, defaults[i].value);
}

/* PMIx_server_setup_fork would supply these, but the library has not been loaded. */
void keel_hosting_add_variables(const struct keel_agent *agent, int rank, char *text, size_t size)
{
    static const char *const releases[] = {"2", "21", "3", "4", "41"};
    if (!agent->hosting || !agent->hosting->door.start)
        return;
    const struct keel_door *door = &agent->hosting->door;
    int world_rank = agent->board->first_rank + rank;
    keel_append(text, size, "PMI_PORT=127.0.0.1:%d\nPMI_ID=%d\nPMI_RANK=%d\nPMI_SIZE=%d\n", door->port,
                door->first_id + rank, world_rank, agent->board->world);
    keel_append(
        text, size,
        "PMIX_NAMESPACE=%s\nPMIX_RANK=%d\nPMIX_HOSTNAME=%s\nPMIX_SERVER_TMPDIR=%s\nPMIX_SYSTEM_TMPDIR=%s\n"
        "PMIX_SECURITY_MODE=native\nPMIX_MCA_psec=native\nPMIX_GDS_MODULE=hash\n"
        "PMIX_BFROP_BUFFER_TYPE=PMIX_BFROP_BUFFER_NON_DESC\n",
        door->namespace, world_rank, door->name, door->folder, door->folder);
    for (size_t i = 0; i < KEEL_COUNT_OF(releases); i++)
        keel_append(text, size, "PMIX_SERVER_URI%s=" KEEL_PMI_SERVER_NAMESPACE ".%d;tcp4://127.0.0.1:%d\n",
                    releases[i], agent->board->node, door->port);
    add_defaults(agent, text, size);
}

bool keel_hosting_is_in_use(const struct keel_agent *agent)
{
    return agent->hosting && agent->hosting->door.in_use;
}
