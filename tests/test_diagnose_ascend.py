"""Every root-cause scenario of Ascend FaultDiag, by its code there, in both of HCCL's formats."""

import pytest
from diagnosing import Ascend, diagnose, kernel, write

SCENARIOS = []
RENDEZVOUS = "topo exchange agent get socket timeout! timeout[120]"


def scenario(kind, ranks):
    def add(build):
        SCENARIOS.append(pytest.param(build, kind, ranks, id=build.__name__))

    return add


def all_time_out(job, **of_rank_2):
    job.join()
    for rank in range(4):
        job.time_out(rank, **(of_rank_2 if rank == 2 else {}))


@scenario("unknown", [1])
def errors_without_timeouts_101(job):
    job.join()
    job.log(1, 50, "something that no rule knows")


@scenario("none", [])
def no_errors_102(job):
    job.join()


@scenario("link-setup", [3])
def late_for_links_107(job):
    job.join()
    for rank in range(4):
        job.fail_link(rank, 3 if rank < 3 else 0, second=200 if rank < 3 else 900)


@scenario("link-setup", [1, 2])
def link_cycle_108(job):
    job.join()
    for rank, peer in enumerate([1, 2, 1, 0]):
        job.fail_link(rank, peer)


@scenario("collective-timeout", [3])
def device_wait_chain_109(job):
    job.join()
    for rank, peer in enumerate([1, 2, 3, 4294967295]):
        job.log(
            rank, 2000, f"[TaskException]base information is type:NOTIFY WAIT, remoteRank:{peer}, taskId:2"
        )


@scenario("collective-timeout", [2])
def late_110(job):
    all_time_out(job, second=4100)


@scenario("collective-timeout", [])
def nothing_differs_111(job):
    all_time_out(job)


@scenario("collective-timeout", [2])
def silent_112(job):
    job.join()
    for rank in 0, 1, 3:
        job.time_out(rank)


@scenario("device-kernel-error", [3])
def other_error_first_113(job):
    job.join()
    job.log(3, 100, "Aicore kernel execute failed, device_id=12")
    for rank in 0, 1:
        job.time_out(rank)


@scenario("collective-timeout", [])
def no_identity_114(job):
    job.log(0, 2000, "FFTS+ run failed")


@scenario("network-link", [3])
def common_target_116(job):
    job.join()
    for rank in 0, 1:
        job.log(rank, 100, f"[Heartbeat]cqe err status[12], time:[x], ip:[{job.address(3)}]")


@scenario("network-link", [0, 3])
def one_link_116(job):
    job.join()
    job.log(0, 100, f"cqe error status[12], remoteIP:[{job.address(3)}]")


@scenario("link-setup", [1])
def late_for_rendezvous_117(job):
    job.enter(0, 1, 2, 3)
    for rank in range(4):
        job.log(rank, 500 if rank == 1 else 120, RENDEZVOUS)


@scenario("link-setup", [0])
def rendezvous_root_118(job):
    job.log(0, 0, "HcclGetRootInfo success, take time [9]us, identifier[world]", "INFO")
    job.enter(0, 1, 2, 3)
    for rank in range(4):
        job.log(rank, 120, RENDEZVOUS)


@scenario("link-setup", [2])
def silent_at_rendezvous_119(job):
    job.enter(0, 1, 2, 3)
    for rank in 0, 1, 3:
        job.log(rank, 120, RENDEZVOUS)


@scenario("bad-config", [1])
def tls_minority_120(job):
    job.join()
    for rank in range(4):
        job.log(rank, 1, f"TLS SWITCH ({int(rank == 1)})", "INFO")
        job.fail_link(rank, (rank + 1) % 4)


@scenario("link-setup", [2, 3])
def never_connected_121(job):
    job.enter(0)
    job.log(0, 120, "topo exchange server get socket timeout! timeout[120]")
    job.log(
        0, 120, "[DisplayConnectionedRank]connected rankinfo[LINE 0]: [0000000000000000],[0000000000000001];"
    )


@scenario("collective-timeout", [2])
def behind_122(job):
    all_time_out(job, index=6)


@scenario("collective-mismatch", [2])
def other_operation_123(job):
    all_time_out(job, op="AllGather")


@scenario("collective-timeout", [])
def all_in_one_cycle_124(job):
    job.join()
    for rank in range(4):
        job.time_out(rank, awaits=(rank + 1) % 4)


@scenario("collective-timeout", [1])
def waits_for_itself_125(job):
    job.join()
    for rank, peer in enumerate([1, "local", 1, 2]):
        job.time_out(rank, awaits=peer)


@scenario("collective-timeout", [3])
def heartbeat_126(job):
    all_time_out(job)
    job.log(
        0, 2000, f"Cluster Exception Location[IP/ID]:[{job.server(3)}/12], ExceptionType:[Stuck Occurred]"
    )


@scenario("link-setup", [])
def not_back_after_restart_128(job):
    for rank in range(4):
        for second in 0, 300:
            job.log(rank, second, "attr init success, timeout=0ms.", "INFO")
    job.join(0, 1, 2, second=310)


@scenario("collective-timeout", [0])
def no_timeout_report_130(job):
    job.join()
    for rank in 1, 2, 3:
        job.log(rank, 400, "ReportTimeoutProc: report timeout! streamId=3", "EVENT")


@scenario("link-setup", [1])
def transport_chain_with_two_digit_devices_132(job):
    job.join()
    job.log(1, 200, "[Recv][RaSocket]errNo[0x500000d] recv fail, size[2239]")
    for rank, peer in (0, 3), (2, 3), (3, 1):
        job.log(rank, 200, f"Transport init error! remoteIpAddr[{job.server(peer)}/{job.device(peer)}]")


@scenario("link-setup", [])
def transport_errors_without_a_chain_133(job):
    job.join()
    for rank in range(4):
        job.log(rank, 200, "Transport init error! createLink para:remoteIpAddr[]")


@scenario("collective-timeout", [3])
def group_ranks_become_global(job):
    job.join()
    for member, rank in enumerate([1, 3]):
        job.log(
            rank, 5, f"hcclCommInitInfo:commId[c], rank[{member}], totalRanks[2], identifier[pair]", "INFO"
        )
    job.time_out(1, awaits=1, group=("pair", 2, 0))


@scenario("none", [])
def resumed(job):
    all_time_out(job, index=6)
    for rank in range(4):
        job.log(rank, 2100, "HcclCommResume:success", "INFO")


@scenario("collective-timeout", [2])
def newest_process_of_a_device(job):
    job.join(0, second=-900, pid=400)
    job.log(0, -800, "Aicore kernel execute failed", pid=400)
    all_time_out(job, index=6)


@pytest.mark.parametrize(
    "form",
    [{}, {"current": True, "skew": 3600, "ipv6": True}],
    ids=["old-format", "current-format-skewed-ipv6"],
)
@pytest.mark.parametrize(("build", "kind", "ranks"), SCENARIOS)
def test_scenario(tmp_path, build, kind, ranks, form):
    job = Ascend(**form)
    build(job)
    found = diagnose(write(tmp_path, job.files))
    assert (found["class"], found["root_ranks"]) == (kind, ranks)
    if ranks and "121" not in build.__name__:
        assert found["root_hosts"] == sorted({f"worker-{rank // 2}" for rank in ranks})


def test_without_a_plog_nobody_is_blamed_115(tmp_path):
    found = diagnose(write(tmp_path, {"worker-0/messages": [kernel("worker-0", "eth0: renamed")]}))
    assert (found["class"], found["root_ranks"]) == ("none", [])
    assert "the job's own output" in found["missing"]


def test_a_plog_with_nothing_usable_blames_nobody_127(tmp_path):
    found = diagnose(write(tmp_path, {"worker-0/process_log/debug/plog/plog-500_1.log": ["cut sho"]}))
    assert (found["class"], found["root_ranks"]) == ("none", [])
    assert "Nothing says that the job finished" in found["notes"][0]


@pytest.mark.parametrize(
    ("code", "kind"), [("MIE05E01001A", "network-link"), ("MIE05E01001B", "link-setup")], ids=["129", "131"]
)
@pytest.mark.parametrize(("links", "ranks"), [([(0, 3)], [0, 3]), ([(0, 2), (1, 2)], [2])])
def test_mindie_names_the_ends_of_its_links(tmp_path, code, kind, links, ranks):
    head = "[2025-03-01 10:00:00.120+08:00] [81] [85] [llm]"
    logs = [
        [
            f"{head} [INFO] [a.py:9] : local link info: global_rank = {rank}, local_host_ip = 10.0.0.1, "
            f"local_device_ip = 10.9.0.{rank}, local_physical_device_id = {rank % 2}."
        ]
        for rank in range(4)
    ]
    for rank, peer in links:
        logs[rank].append(f"{head} [ERROR] [a.py:9] : No link from 10.9.0.{rank} to 10.9.0.{peer}: {code}")
    files = {f"worker-{n // 2}/mindie/log/debug/mindie-llm_{n}_1.log": log for n, log in enumerate(logs)}
    found = diagnose(write(tmp_path, files))
    assert (found["class"], found["root_ranks"]) == (kind, ranks)
    assert found["root_hosts"] == sorted({f"worker-{rank // 2}" for rank in ranks})


@pytest.mark.parametrize(
    ("before", "after", "rule"),
    [
        ("link status: UP", "link status: UP", "hccl.notify-timeout"),
        ("link status: UP", "link status: DOWN", "npu.port-changed"),
        ("link status: DOWN", "link status: UP", "hccl.notify-timeout"),
        ("link status: DOWN", "link status: DOWN", "npu.no-link"),
        ("link status: UP", "no such device", "npu.vanished"),
    ],
)
def test_an_npus_state_before_against_after(tmp_path, before, after, rule):
    job = Ascend()
    all_time_out(job)
    for name, state in ("before", before), ("after", after):
        blocks = ["hccn_tool -i 11 -link -g", "link status: UP", "", "hccn_tool -i 12 -link -g", state]
        job.files[f"worker-1/environment_check/npu_info_{name}.txt"] = blocks
    found = diagnose(write(tmp_path, job.files))
    assert found["rule"] == rule
    assert found["root_hosts"] == ([] if rule.startswith("hccl") else ["worker-1"])


def test_a_skew_past_the_timeout_does_not_make_a_host_late(tmp_path):
    job = Ascend(skew=180)
    job.join()
    for rank, peer in enumerate([1, 0, 0, 1]):
        job.fail_link(rank, peer)
    found = diagnose(write(tmp_path, job.files))
    assert found["root_ranks"] == [0, 1]
    assert "worker-1 seems to be off by +180 s" in found["notes"][0]


def test_the_current_format_shows_different_counts(tmp_path):
    job = Ascend(current=True)
    all_time_out(job, count=512)
    found = diagnose(write(tmp_path, job.files))
    assert (found["class"], found["root_ranks"]) == ("collective-mismatch", [2])


def test_a_chain_from_the_optical_module_to_the_timeout(tmp_path):
    job = Ascend()
    job.join()
    for rank in 0, 1:
        job.log(rank, 100, f"cqe err status[12], ip:[{job.address(3)}]")
        job.time_out(rank)
    event = "[EVENT] DMS(-2,dms): 2025-03-01-10:01:30.120.000 70 (device_id:12 die_id:0) event_id=0x81078603"
    job.files["worker-1/device_log/slog/dev-os-3/run/event/event_1.log"] = [event]
    job.files["worker-1/environment_check/npu_info_after.txt"] = [
        "hccn_tool -i 12 -optical -g",
        "present   : not present",
    ]
    found = diagnose(write(tmp_path, job.files))
    assert (found["class"], found["root_ranks"], found["root_hosts"]) == ("network-link", [3], ["worker-1"])
    assert [line["rule"] for line in found["evidence"][:3]] == ["npu.optical", "npu.port", "hccl.cqe"]


@pytest.mark.parametrize(("back_at", "kind"), [("00:09", "none"), ("01:00", "network-link")])
def test_a_short_flap_is_no_fault(tmp_path, back_at, kind):
    records = [
        f"[devid 0]    Sat Mar  1 10:{back_at} 2025    LINK UP",
        "[devid 0]    Sat Mar  1 10:00:00 2025    LINK DOWN",
    ]
    assert diagnose(write(tmp_path, {"npu_info_after.txt": records}))["class"] == kind


def metrics(kind):
    """Two workers of two devices each; device 1 of worker-1 has the trouble `kind`."""
    files = {}
    for worker in range(2):
        folder, series = f"worker-{worker}/environment_check", []
        for device in range(2):
            own = kind if (worker, device) == (1, 1) else None
            clocks = [1000] * 3 + [800 if own in ("slow.throttled", "slow.overheated") else 1000] * 5
            rows = [
                f"{t},{device},70,{clock},{110 if own == 'slow.overheated' else 60}"
                for t, clock in enumerate(clocks)
            ]
            files[f"{folder}/npu_smi_{device}_details.csv"] = ["time,dev_id,power,freq,temp", *rows]
            rows = [
                f"{t},{device},{t * (9000 if own == 'slow.congested' else 200)},{t}0000" for t in range(8)
            ]
            files[f"{folder}/npu_{device}_details.csv"] = [
                "timestamp,npu_index,mac_rx_pfc_pkt_num,roce_tx_all_pkt_num",
                *rows,
            ]
            samples = ",".join(f'[{t}, "{90 if own == "slow.starved" else 480 + t}"]' for t in range(8))
            series.append(f'"ma_node_cpu_{500 + device}": [{samples}]')
        files[f"{folder}/host_metrics_64.json"] = f"{{{','.join(series)}}}"
    return files


@pytest.mark.parametrize(
    "kind", ["slow.throttled", "slow.overheated", "slow.congested", "slow.starved", "none"]
)
def test_slow_jobs(tmp_path, kind):
    found = diagnose(write(tmp_path, metrics(kind)))
    assert (found["rule"], found["slow"]) == (kind, kind != "none")
    assert found["root_hosts"] == ([] if kind == "none" else ["worker-1"])


def test_metrics_as_a_spreadsheet_saves_them(tmp_path):
    rows = ['"1,670,052,429";2;"1.000";35,5', *(f"{time};2;800;106,5" for time in range(4))]
    found = diagnose(write(tmp_path, {"clocks.csv": ["NPU 2", "", "Time;Dev Id;Freq;Temp", *rows]}))
    assert (found["rule"], found["not_read"]) == ("slow.overheated", [])
