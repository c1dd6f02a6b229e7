#include "base/settings_table.h"

#include <string.h>

#include "base/clock.h"
#include "base/text.h"

#define FIELD(member) offsetof(struct keel_config, member)
#define DAY (86400 * KEEL_SECOND)
#define HCCL_CONNECT_TIMEOUT .variable = "HCCL_CONNECT_TIMEOUT", .counted = {"seconds", 120, 7200, NULL}
#define TIB (INT64_C(1) << 40)

/* clang-format off */
const struct keel_setting keel_settings[] = {
    {.name = "nproc-per-node", .letter = 'n', .alias = "nproc", .torchrun = true, .offset = FIELD(nproc),
     .type = &keel_ranks_type, .min = 1, .max = KEEL_MAX_LOCAL_RANKS, .initial = "1",
     .help = "Ranks to start on this machine: a number, auto or cpu for one per usable CPU, or gpu for one "
             "per visible GPU."},
    {.name = "nnodes", .alias = "nnode", .torchrun = true, .offset = FIELD(nnodes),
     .type = &keel_nodes_type, .min = 1, .max = KEEL_MAX_NODES, .initial = "1",
     .help = "Machines in the job, spare ones included."},
    {.name = "node-rank", .torchrun = true, .variable = "JOB_COMPLETION_INDEX", .offset = FIELD(node_rank),
     .type = &keel_count_type, .max = KEEL_MAX_NODES - 1, .initial = "0",
     .help = "This machine's number among them, below nnodes."},
    {.name = "spare-nodes", .offset = FIELD(spare_nodes),
     .type = &keel_count_type, .max = KEEL_MAX_NODES - 1, .initial = "0",
     .help = "How many of the last nodes run no ranks until they take over a lost node's."},
    {.name = "min-nodes", .offset = FIELD(min_nodes),
     .type = &keel_count_type, .min = 1, .max = KEEL_MAX_NODES, .initial = "auto",
     .help = "Go on with as few working nodes as this when no replacement comes, and grow back when one "
             "does. That is not exact; auto does neither unless it is told to."},
    {.name = "master-addr", .torchrun = true, .variable = "MASTER_ADDR", .offset = FIELD(master_addr),
     .type = &keel_host_type, .initial = "127.0.0.1",
     .help = "Node 0's address, which ranks get as MASTER_ADDR."},
    {.name = "master-port", .torchrun = true, .variable = "MASTER_PORT", .offset = FIELD(master_port),
     .type = &keel_count_type, .min = 1024, .max = 65535, .initial = "auto",
     .help = "The port that ranks get as MASTER_PORT; auto is a free one, or 29500 on several nodes."},
    {.name = "control-port", .offset = FIELD(control_port),
     .type = &keel_count_type, .min = 1024, .max = 65535, .initial = "auto",
     .help = "The port at which agents reach node 0; auto is the one after master-port."},
    {.name = "local-addr", .torchrun = true, .offset = FIELD(local_addr),
     .type = &keel_optional_host_type, .initial = "",
     .help = "The address at which other nodes reach this one. Keel finds one if this is not set."},
    {.name = "rdzv-endpoint", .torchrun = true, .offset = FIELD(rdzv_endpoint),
     .type = &keel_endpoint_type, .initial = "",
     .help = "Supplies master-addr and master-port where those are not given. Port 0 means auto."},
    {.name = "rdzv-id", .torchrun = true, .offset = FIELD(rdzv_id),
     .type = &keel_text_type, .initial = "",
     .help = "Your name for the run, the same on every node, which ranks get as TORCHELASTIC_RUN_ID."},
    {.name = "role", .torchrun = true, .offset = FIELD(role),
     .type = &keel_text_type, .initial = "default",
     .help = "The name that ranks get as ROLE_NAME."},

    {.name = "retry-times", .variable = "TTP_RETRY_TIMES", .offset = FIELD(retry_times),
     .type = &keel_count_type, .min = 1, .max = 300, .initial = "10",
     .help = "Attempts to reach node 0. The first lasts 1s, and each next one twice as long, up to 2m."},
    {.name = "join-timeout", HCCL_CONNECT_TIMEOUT, .offset = FIELD(join_timeout_ns),
     .type = &keel_duration_type, .min = KEEL_MS, .max = 365 * DAY, .initial = "10m",
     .help = "How long node 0 waits for all nodes to join."},
    {.name = "node-timeout", .offset = FIELD(node_timeout_ns),
     .type = &keel_duration_type, .min = 100 * KEEL_MS, .max = DAY, .initial = "2500ms",
     .help = "Silence after which a node is lost."},
    {.name = "replace-timeout", .offset = FIELD(replace_timeout_ns),
     .type = &keel_duration_type, .max = 365 * DAY, .initial = "5m",
     .help = "How long a lost node's place may stay vacant, or a majority of the nodes out of reach."},
    {.name = "health-check", .offset = FIELD(health_check),
     .type = &keel_command_type, .initial = "",
     .help = "Tests this host. A host on which it fails is retired from the job."},
    {.name = "on-fault-exec", .offset = FIELD(on_fault_exec),
     .type = &keel_command_type, .initial = "",
     .help = "Runs after a fault, for example to drain the host."},
    {.name = "hook-timeout", .offset = FIELD(hook_timeout_ns),
     .type = &keel_duration_type, .min = KEEL_MS, .max = DAY, .initial = "60s",
     .help = "How long health-check and on-fault-exec may run."},

    {.name = "token-file", .offset = FIELD(tls.token_file),
     .type = &keel_file_type, .initial = "",
     .help = "The secret that the nodes share, where there are no certificates and KEEL_TOKEN is not set. "
             "Keel uses ~/.keel/token if this is not set."},
    {.name = "tls-cert", .offset = FIELD(tls.certificate),
     .type = &keel_file_type, .initial = "",
     .help = "This node's certificate in PEM, then any intermediate ones. Needs tls-key and tls-ca."},
    {.name = "tls-key", .offset = FIELD(tls.key),
     .type = &keel_file_type, .initial = "",
     .help = "That certificate's private key in PEM, with no passphrase."},
    {.name = "tls-ca", .offset = FIELD(tls.authority),
     .type = &keel_file_type, .initial = "",
     .help = "The authorities, in PEM, from one of which every node's certificate must come."},
    {.name = "tls-crl", .offset = FIELD(tls.revocations),
     .type = &keel_file_type, .initial = "",
     .help = "Their revocation lists in PEM."},
    {.name = "cert-check-period", .variable = "TTP_ACCLINK_CHECK_PERIOD_HOURS",
     .counted = {"hours", 24, 720, NULL}, .offset = FIELD(tls.check_period_ns),
     .type = &keel_duration_type, .min = 10 * KEEL_MS, .max = 30 * DAY, .initial = "7d",
     .help = "How often the certificate files are read and checked again."},
    {.name = "cert-warn-ahead", .variable = "TTP_ACCLINK_CERT_CHECK_AHEAD_DAYS",
     .counted = {"days", 7, 180, NULL}, .offset = FIELD(tls.warn_ahead_ns),
     .type = &keel_duration_type, .min = 10 * KEEL_MS, .max = 180 * DAY, .initial = "30d",
     .help = "How long before a certificate expires Keel starts to warn. At least cert-check-period."},

    {.name = "ofi-library", .variable = "COMEX_OFI_LIBRARY", .in_rank = true, .offset = FIELD(net.library),
     .type = &keel_file_type, .initial = "libfabric.so.1",
     .help = "The libfabric that carries data between nodes."},
    {.name = "ofi-provider", .variable = "COMEX_OFI_PROVIDER", .in_rank = true, .offset = FIELD(net.provider),
     .type = &keel_text_type, .initial = "",
     .help = "Its provider, as fi_info names it. Keel takes the first that will do if this is not set."},
    {.name = "ofi-cq-entries", .variable = "COMEX_OFI_CQ_ENTRIES_COUNT", .in_rank = true,
     .offset = FIELD(net.cq_entries), .type = &keel_count_type, .min = 1, .max = 1024, .initial = "8",
     .help = "The most completions that one read of the completion queue takes."},
    {.name = "ofi-progress-thread", .variable = "COMEX_OFI_PROGRESS_THREAD", .in_rank = true,
     .offset = FIELD(net.progress_thread), .type = &keel_switch_type, .initial = "on",
     .help = "Keep transfers between nodes moving from a thread while the rank computes."},
    {.name = "ofi-native-atomics", .variable = "COMEX_OFI_NATIVE_ATOMICS", .in_rank = true,
     .offset = FIELD(net.native_atomics), .type = &keel_switch_type, .initial = "on",
     .help = "Use the provider's atomics for one-sided operations, and emulate only what it lacks."},
    {.name = "ofi-atomics-emulation", .variable = "COMEX_OFI_ATOMICS_EMULATION_TYPE", .in_rank = true,
     .offset = FIELD(net.emulates_at_target), .type = &keel_count_type, .max = 1, .initial = "1",
     .help = "Where atomics are emulated: 0 at the origin, 1 at the target."},
    {.name = "ofi-log-level", .variable = "COMEX_OFI_LOG_LEVEL", .in_rank = true,
     .offset = FIELD(net.log_level), .type = &keel_count_type, .max = 4, .initial = "0",
     .help = "What the data path logs: 0 errors, 1 warnings, 2 information, 3 debugging, 4 every transfer."},

    {.name = "serve-mpi", .offset = FIELD(serve_mpi),
     .type = &keel_switch_type, .initial = "on",
     .help = "Serve PMIx and PMI-1, so that the ranks of an MPI program find each other."},
    {.name = "mpi-conf", .offset = FIELD(mpi.conf),
     .type = &keel_file_type, .initial = "",
     .help = "Slurm's mpi.conf, which supplies the pmix settings. Keel looks beside slurm.conf if this is not "
             "set."},
    {.name = "pmix-coll-fence", .mpi_key = "PMIxCollFence", .variable = "SLURM_PMIX_FENCE",
     .job_wide = true, .offset = FIELD(mpi.coll_fence), .type = &keel_choice_type,
     .choices = {"mixed", "tree", "ring"}, .initial = "mixed",
     .help = "How agents run a fence; mixed chooses for each one."},
    {.name = "pmix-fence-barrier", .mpi_key = "PMIxFenceBarrier", .variable = "SLURM_PMIX_FENCE_BARRIER",
     .job_wide = true, .offset = FIELD(mpi.fence_barrier), .type = &keel_switch_type, .initial = "off",
     .help = "Run fences that collect no data as tree barriers, whatever pmix-coll-fence says."},
    {.name = "pmix-direct-conn", .mpi_key = "PMIxDirectConn", .variable = "SLURM_PMIX_DIRECT_CONN",
     .job_wide = true, .offset = FIELD(mpi.direct_conn), .type = &keel_switch_type, .initial = "on",
     .help = "Send fences over links between the agents concerned. With off they are relayed over the links "
             "that exist anyway."},
    {.name = "pmix-direct-conn-early", .mpi_key = "PMIxDirectConnEarly",
     .variable = "SLURM_PMIX_DIRECT_CONN_EARLY", .offset = FIELD(mpi.direct_conn_early),
     .type = &keel_switch_type, .initial = "off",
     .help = "Open the direct links when the job starts, ahead of the first fence."},
    {.name = "pmix-direct-same-arch", .mpi_key = "PMIxDirectSameArch", .variable = "SLURM_PMIX_SAMEARCH",
     .offset = FIELD(mpi.direct_same_arch), .type = &keel_switch_type, .initial = "off",
     .help = "Send headers over direct links in native layout, if the nodes agree on one."},
    {.name = "pmix-direct-conn-ucx", .mpi_key = "PMIxDirectConnUCX", .variable = "SLURM_PMIX_DIRECT_CONN_UCX",
     .job_wide = true, .offset = FIELD(mpi.direct_conn_ucx), .type = &keel_switch_type, .initial = "off",
     .help = "Carry the direct links over UCX, unencrypted."},
    {.name = "pmix-net-devices-ucx", .mpi_key = "PMIxNetDevicesUCX", .variable = "UCX_NET_DEVICES",
     .offset = FIELD(mpi.net_devices_ucx), .type = &keel_text_type, .initial = "",
     .help = "The network devices that those links may use."},
    {.name = "pmix-tls-ucx", .mpi_key = "PMIxTlsUCX", .variable = "UCX_TLS", .offset = FIELD(mpi.tls_ucx),
     .type = &keel_text_type, .initial = "",
     .help = "The UCX transports that those links may use, between commas."},
    {.name = "pmix-timeout", .mpi_key = "PMIxTimeout", .variable = "SLURM_PMIX_TIMEOUT",
     .counted = {"seconds", 1, INT32_MAX, "never"}, .offset = FIELD(mpi.timeout_ns),
     .type = &keel_duration_type, .min = KEEL_MS, .max = 50000 * DAY, .may_be_never = true, .initial = "300s",
     .help = "How long a fence waits before it fails and names the ranks that did not enter it."},
    {.name = "pmix-cli-tmp-dir-base", .mpi_key = "PMIxCliTmpDirBase", .variable = "SLURM_PMIX_TMPDIR",
     .offset = FIELD(mpi.cli_tmp_dir_base), .type = &keel_text_type, .range = "a path", .initial = "",
     .help = "The directory in which PMIx gets one of its own for temporary files."},
    {.name = "pmix-env", .mpi_key = "PMIxEnv", .offset = FIELD(mpi.env),
     .type = &keel_text_type, .range = "NAME=VALUE between semicolons", .initial = "",
     .help = "Variables for the ranks and the PMIx server. They replace those that the job inherits."},
    {.name = "pmix-debug", .mpi_key = "PMIxDebug", .variable = "PMIX_DEBUG", .offset = FIELD(mpi.debug),
     .type = &keel_count_type, .max = UINT32_MAX, .initial = "0",
     .help = "Above 0, log what the PMIx server and the fences do."},

    {.name = "max-restarts", .torchrun = true, .offset = FIELD(max_restarts),
     .type = &keel_count_type, .max = 1000000, .initial = "auto",
     .help = "Recoveries allowed in any hour; auto is 10, or 0 for a job that protects no state."},
    {.name = "on-fault", .offset = FIELD(on_fault),
     .type = &keel_choice_type, .choices = {"recover", "dump", "exit"}, .initial = "recover",
     .help = "Whether a fault starts a recovery, ends the job with a checkpoint, or ends it without one."},
    {.name = "manager-task", .variable = "MINDX_TASK_ID", .offset = FIELD(manager_task),
     .type = &keel_text_type, .initial = "",
     .help = "The job's name at a cluster manager. If this is set, the manager chooses what is done about "
             "each fault."},
    {.name = "manager-timeout", .variable = "MINDIO_WAIT_MINDX_TIME", .counted = {"seconds", 1, 3600, NULL},
     .offset = FIELD(manager_timeout_ns),
     .type = &keel_duration_type, .min = KEEL_MS, .max = DAY, .initial = "30s",
     .help = "How long a manager has to choose. After that the job is saved, and ends."},
    {.name = "action-time-limit", .variable = "TTP_NORMAL_ACTION_TIME_LIMIT",
     .counted = {"seconds", 30, 1800, NULL}, .in_rank = true, .offset = FIELD(callbacks.limit_ns),
     .type = &keel_duration_type, .min = KEEL_MS, .max = DAY, .initial = "180s",
     .help = "How long each of the application's callbacks may run."},
    {.name = "stop-clean-before-dump", .variable = "TTP_STOP_CLEAN_BEFORE_DUMP", .in_rank = true,
     .offset = FIELD(callbacks.stop_clean_before_dump), .type = &keel_switch_type, .initial = "off",
     .help = "Run the application's stop and clean callbacks before its save callback."},
    {.name = "mindspore", .variable = "MINDIO_FOR_MINDSPORE", .true_or_1 = true, .in_rank = true,
     .offset = FIELD(callbacks.mindspore), .type = &keel_switch_type, .initial = "off",
     .help = "Give keel.tft's callbacks MindSpore's forms. In MINDIO_FOR_MINDSPORE only True and 1 mean on."},
    {.name = "use-agent-store", .variable = "TORCHELASTIC_USE_AGENT_STORE", .true_or_1 = true, .in_rank = true,
     .offset = FIELD(callbacks.use_agent_store), .type = &keel_switch_type, .initial = "off",
     .help = "Under keel.tft, make PyTorch a client of the agents' store from the start. Otherwise rank 0 is "
             "the server until the first fault."},
    {.name = "stuck-after", .variable = "HCCL_EXEC_TIMEOUT", .counted = {"seconds", 1, INT32_MAX, "never"},
     .in_rank = true, .offset = FIELD(stuck_after_ns),
     .type = &keel_duration_type, .min = KEEL_MS, .max = 36500 * DAY, .may_be_never = true, .initial = "auto",
     .help = "How long a rank may keep others waiting before it is replaced; auto is the job's collective "
             "timeout, or 30m if it has none."},
    {.name = "suspect-after", .offset = FIELD(suspect_after_ns),
     .type = &keel_duration_type, .min = KEEL_MS, .max = 365 * DAY, .may_be_never = true, .initial = "auto",
     .help = "How long before such a rank is named as a suspect; auto is 10s or five usual steps, whichever "
             "is longer, but at most half of stuck-after."},
    {.name = "stuck-detection", .variable = "HCCL_DFS_CONFIG:stuck_detection", .offset = FIELD(stuck_detection),
     .in_rank = true, .type = &keel_switch_type, .initial = "on",
     .help = "Name ranks that are stuck, stopped or cut off while the job runs, and replace them."},
    {.name = "connect-timeout", HCCL_CONNECT_TIMEOUT, .offset = FIELD(connect_timeout_ns),
     .type = &keel_duration_type, .min = KEEL_MS, .max = 365 * DAY, .may_be_never = true, .initial = "auto",
     .help = "How long ranks wait for one that has not joined or come to the loop, or for a link that has "
             "never worked; auto is stuck-after, but at least 2m."},
    {.name = "connect-probe", .variable = "HCCL_DFS_CONFIG:connection_fault_detection_time",
     .counted = {"seconds", 20, 7200, "0"}, .offset = FIELD(connect_probe_ns),
     .type = &keel_duration_type, .max = DAY, .initial = "20s",
     .help = "How long after connect-timeout Keel may go on looking for the cause. With 0 the job fails at "
             "once, and no cause is sought."},
    {.name = "fault-spreading", .variable = "HCCL_DFS_CONFIG:cluster_heartbeat",
     .offset = FIELD(fault_spreading), .type = &keel_switch_type, .initial = "on",
     .help = "Name the root of a fault in every rank's log and error. Nodes watch each other regardless."},
    {.name = "watch-torch", .in_rank = true, .offset = FIELD(watch_torch),
     .type = &keel_switch_type, .initial = "on",
     .help = "Watch the torch.distributed calls of a script that does not use Keel."},
    {.name = "mismatch-check", .variable = "HCCL_DFS_CONFIG:inconsistent_check", .in_rank = true,
     .offset = FIELD(checks.mismatch), .type = &keel_choice_type, .choices = {"on", "off", "first"},
     .initial = "on",
     .help = "Compare what the ranks call in every operation; first is the same as on. With off, another type "
             "or reduce operation passes if it moves the same bytes. All nodes must agree."},
    {.name = "task-monitor", .variable = "HCCL_DFS_CONFIG:task_monitor_interval",
     .counted = {"ms", 0, 7200000, NULL}, .in_rank = true, .offset = FIELD(checks.monitor_ns),
     .type = &keel_duration_type, .max = DAY, .initial = "0",
     .help = "Log an operation each time it has waited this much longer, with the keyword StreamTaskMonitor. "
             "0 is off."},
    {.name = "shutdown-timeout", .torchrun = true, .variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
     .offset = FIELD(shutdown_timeout_ns), .type = &keel_duration_type, .max = DAY, .initial = "10s",
     .help = "Time between the signal that asks ranks to end and SIGKILL."},
    {.name = "snapshot-every", .in_rank = true, .offset = FIELD(snapshot_every),
     .type = &keel_count_type, .min = 1, .max = 1000000000, .initial = "1",
     .help = "Steps between snapshots. A larger number copies less, and repeats more steps after a fault."},
    {.name = "verify-every", .in_rank = true, .offset = FIELD(verify_every),
     .type = &keel_count_type, .max = 1000000000, .initial = "100",
     .help = "Steps between comparisons of all replicated bytes. A rank that differs is repaired, exactly if "
             "every snapshot is compared. With 0 a difference that shows ends the job."},
    {.name = "record-limit", .in_rank = true, .offset = FIELD(record_limit),
     .type = &keel_size_type, .max = TIB, .initial = "256MiB",
     .help = "Room, for each rank, for the results of collectives before the loop, which a replacement "
             "replays."},
    {.name = "inner-backend", .in_rank = true, .offset = FIELD(inner_backend),
     .type = &keel_backends_type, .initial = "",
     .help = "The backend of PyTorch that carries device tensors inside Keel's. If this is not set it is the "
             "device's usual one, such as nccl."},
    {.name = "memory-limit", .offset = FIELD(memory_limit),
     .type = &keel_size_type, .min = 1, .max = 1024 * TIB, .initial = "auto",
     .help = "Cap on the job's shared memory; auto is what the machine and the cgroup have free."},

    {.name = "checkpoint-dir", .offset = FIELD(checkpoints.dir),
     .type = &keel_optional_folder_type, .initial = "",
     .help = "Where checkpoints go and are resumed from; all nodes must share it. If this is not set, each job "
             "gets its own under log-dir."},
    {.name = "resume", .offset = FIELD(checkpoints.resume),
     .type = &keel_resume_type, .initial = "auto",
     .help = "What the job starts from; auto is the newest whole checkpoint in checkpoint-dir, if there is one."},
    {.name = "checkpoint-every", .offset = FIELD(checkpoints.every),
     .type = &keel_interval_type, .initial = "0",
     .help = "Also write checkpoints while the job runs, this many steps or this long apart. 0 is off."},
    {.name = "checkpoint-keep", .alias = "keep-checkpoints", .offset = FIELD(checkpoints.keep),
     .type = &keel_count_type, .min = 1, .max = 1000000, .initial = "3",
     .help = "How many of the newest checkpoints stay."},
    {.name = "checkpoint-timeout", .offset = FIELD(checkpoints.timeout_ns),
     .type = &keel_duration_type, .min = 10 * KEEL_MS, .max = DAY, .may_be_never = true, .initial = "5m",
     .help = "How long writing or reading a checkpoint may make no progress at all."},
    {.name = "dump-signal", .offset = FIELD(checkpoints.signal),
     .type = &keel_signal_type, .initial = "none",
     .help = "A signal that, like SIGTERM, ends the job with a checkpoint."},

    {.name = "warm-spare", .offset = FIELD(warm_spare),
     .type = &keel_switch_type, .initial = "on",
     .help = "Keep a Python process with its imports done, and fork replacements from it."},
    {.name = "preload", .offset = FIELD(preload),
     .type = &keel_modules_type, .initial = "",
     .help = "More modules for the warm spare to import."},
    {.name = "python", .variable = "PYTHON_EXEC", .offset = FIELD(python),
     .type = &keel_file_type, .initial = "",
     .help = "The interpreter for Python scripts and modules. Keel finds one if this is not set."},
    {.name = "module", .letter = 'm', .torchrun = true, .offset = FIELD(module),
     .type = &keel_switch_type, .initial = "off",
     .help = "Run the command as a Python module, like python -m."},
    {.name = "no-python", .torchrun = true, .offset = FIELD(no_python),
     .type = &keel_switch_type, .initial = "off",
     .help = "Execute the command itself, never through an interpreter."},

    {.name = "redirects", .letter = 'r', .torchrun = true, .offset = FIELD(redirects),
     .type = &keel_streams_type, .initial = "0",
     .help = "Streams that go to the ranks' files only: 1 is standard output, 2 standard error, 3 both."},
    {.name = "tee", .letter = 't', .torchrun = true, .offset = FIELD(tee),
     .type = &keel_streams_type, .initial = "0",
     .help = "Streams that go to the ranks' files and, marked with the rank, to the console."},
    {.name = "local-ranks-filter", .torchrun = true, .offset = FIELD(local_ranks_filter),
     .type = &keel_rank_list_type, .initial = "",
     .help = "Show only these local ranks' output on the console."},
    {.name = "events", .offset = FIELD(events),
     .type = &keel_file_type, .initial = "",
     .help = "A file for the job's events as JSON lines, besides the one in the log directory."},
    {.name = "log-dir", .torchrun = true, .variable = "TTP_LOG_PATH", .in_rank = true,
     .offset = FIELD(log.dir), .type = &keel_folder_type, .initial = "logs",
     .help = "Where Keel's log, the events and the ranks' output go. It must not be a symbolic link."},
    {.name = "log-level", .variable = "TTP_LOG_LEVEL", .in_rank = true, .offset = FIELD(log.level),
     .type = &keel_choice_type, .choices = {"DEBUG", "INFO", "WARNING", "ERROR"}, .initial = "INFO",
     .help = "The lowest level that Keel's log keeps."},
    {.name = "log-mode", .variable = "TTP_LOG_MODE", .lenient = "PER_PROC", .in_rank = true,
     .offset = FIELD(log.mode), .type = &keel_choice_type, .choices = {"PER_PROC", "ONLY_ONE", "auto"},
     .initial = "auto",
     .help = "A log file for each process, or one for all. With auto, ranks write to their agent's, unless "
             "they use keel.tft or TTP_LOG_PATH is set. In TTP_LOG_MODE any other value means PER_PROC."},
    {.name = "log-stdout", .variable = "TTP_LOG_STDOUT", .in_rank = true, .offset = FIELD(log.to_stdout),
     .type = &keel_switch_type, .initial = "off",
     .help = "Print Keel's log on standard output and make no log file."},
    {0},
};
/* clang-format on */

const struct keel_foreign_flag keel_foreign_flags[] = {
    {"standalone", KEEL_IGNORED_SWITCH},
    {"rdzv-backend", KEEL_IGNORED_VALUE},
    {"rdzv-conf", KEEL_IGNORED_VALUE},
    {"monitor-interval", KEEL_IGNORED_VALUE},
    {"start-method", KEEL_IGNORED_VALUE},
    {"run-path", KEEL_IGNORED_SWITCH},
    {"duplicate-stderr-filters", KEEL_REFUSED},
    {"duplicate-stdout-filters", KEEL_REFUSED},
    {"event-log-handler", KEEL_REFUSED},
    {"exit-barrier-timeout", KEEL_REFUSED},
    {"log-line-prefix-template", KEEL_REFUSED},
    {"logs-specs", KEEL_REFUSED},
    {"numa-binding", KEEL_REFUSED},
    {"print-completion", KEEL_REFUSED},
    {"signals-to-handle", KEEL_REFUSED},
    {"virtual-local-rank", KEEL_REFUSED},
    {0},
};

const struct keel_setting *keel_setting_find(const char *name, size_t length)
{
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        if (keel_spells(name, length, setting->name) ||
            (setting->alias && keel_spells(name, length, setting->alias)))
            return setting;
    return NULL;
}

const struct keel_setting *keel_setting_named(const char *name)
{
    return keel_setting_find(name, strlen(name));
}

const char *keel_variable_name(char buffer[KEEL_NAME_SIZE], const char *prefix, const char *name)
{
    snprintf(buffer, KEEL_NAME_SIZE, "%s%s", prefix, name);
    for (char *letter = buffer; *letter; letter++) {
        if (*letter == '-')
            *letter = '_';
        else if (*letter >= 'a' && *letter <= 'z')
            *letter += 'A' - 'a';
    }
    return buffer;
}

struct keel_spellings keel_setting_flags(const struct keel_setting *setting)
{
    struct keel_spellings flags = {0};
    if (setting->letter)
        snprintf(flags.names[flags.count++], KEEL_NAME_SIZE, "-%c", setting->letter);
    snprintf(flags.names[flags.count++], KEEL_NAME_SIZE, "--%s", setting->name);
    if (setting->alias)
        snprintf(flags.names[flags.count++], KEEL_NAME_SIZE, "--%s", setting->alias);
    if (setting->type == &keel_switch_type && strcmp(setting->initial, "on") == 0)
        snprintf(flags.names[flags.count++], KEEL_NAME_SIZE, "--no-%s", setting->name);
    return flags;
}

struct keel_spellings keel_setting_variables(const struct keel_setting *setting)
{
    struct keel_spellings variables = {0};
    keel_variable_name(variables.names[variables.count++], "KEEL_", setting->name);
    if (setting->torchrun)
        keel_variable_name(variables.names[variables.count++], "PET_", setting->name);
    if (setting->variable)
        snprintf(variables.names[variables.count++], KEEL_NAME_SIZE, "%s", setting->variable);
    return variables;
}
