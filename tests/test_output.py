"""The ranks' output: on the console, in their files, and when nobody reads it."""

import json
import os
import resource
import subprocess
import sys

import pytest
from harness import DEADLINE, KEEL, clean_environment
from launcher import ENDLESS, kept, lines, messages, shell
from managing import ctl
from saving import FAULTY

BOTH_STREAMS = shell("echo out $RANK; echo err $RANK >&2")
# More than the pipes and the agent's queue hold.
FLOOD_LINES = 300_000
FLOOD = f"seq -f %050.0f {FLOOD_LINES}"


def python(text):
    return sys.executable, "-Sc", f"import os; rank = os.environb[b'RANK']\n{text}"


def raw(job):
    return (job.folder / "stdout").read_bytes()


def test_lines_written_in_pieces_stay_whole(start):
    job = start("-n", 2, *shell("printf '%s begins' $RANK; touch $RANK; await go; echo ' and ends'"))
    job.wait_for(lambda: (job.folder / "0").exists() and (job.folder / "1").exists(), "both beginnings")
    (job.folder / "go").touch()
    assert lines(job.finish().stdout) == ["0 begins and ends", "1 begins and ends"]


def test_long_lines_of_both_streams_stay_whole_in_one_pipe(start):
    rank = python("""
for size in [1, 4095, 4096, 65535, 65536, 1 << 20] * 3:
    for fd in 1, 2:
        os.write(fd, rank * size); os.write(fd, b"\\n")""")
    job = start("-n", 3, *rank, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    found = sorted(
        (line[:1], len(line), len(set(line))) for line in job.process.communicate()[0].splitlines()
    )
    sizes = [1, 4095, 4096, 65535, 65536, 1 << 20] * 6
    assert found == sorted((rank, size, 1) for rank in (b"0", b"1", b"2") for size in sizes)
    job.finish()


def test_a_line_without_end_is_passed_on_before_it_fills_the_memory(start):
    job = start(*shell("head -c 40000000 /dev/zero; await go"))
    job.wait_for(lambda: (job.folder / "stdout").stat().st_size, "a part of the line")
    (job.folder / "go").touch()
    assert raw(job.finish()).count(0) == 40_000_000


def test_a_last_line_gets_its_newline(run):
    assert lines(run("-n", 2, *shell("printf 'last of %s' $RANK")).stdout) == ["last of 0", "last of 1"]


def test_a_progress_bar_moves(start):
    job = start(*shell(r"printf '10%%\r'; idle"))
    job.wait_for(lambda: raw(job) == b"10%\r", "the bar")


def test_messages_and_quotes_stay_clear_of_a_progress_bar(run):
    job = run(*shell(r"printf '\r10%%\r20%%\r' >&2; exit 3"), status=1)
    shown = (job.folder / "stderr").read_bytes()
    assert b"\r10%\r20%\r\nkeel: rank 0 " in shown and b"\n  | 20%\r\n" in shown


def test_any_bytes_pass_unchanged(run):
    job = run(*python(r"os.write(1, b'\xff\xfe\0\xc3\r\n'); os._exit(3)"), status=1)
    written = kept(job, "rank-0.0.log").read_bytes().partition(b"keel: a fault in the job: ")[0]
    assert raw(job) == written == b"\xff\xfe\0\xc3\r\n"
    assert b"  | \xff\xfe \xc3\r\n" in (job.folder / "stderr").read_bytes()


@pytest.mark.parametrize(
    ("flags", "out", "err"),
    [
        ("", "out 0,out 1", "err 0,err 1"),
        ("--tee 3", "[default0]:out 0,[default1]:out 1", "[default0]:err 0,[default1]:err 1"),
        ("-t 1:2 --role w", "out 0,out 1", "[w1]:err 1,err 0"),
        ("--redirects 3", "", ""),
        ("-r 0:1,1:2", "out 1", "err 0"),
        ("-r 3 -t 1", "[default0]:out 0,[default1]:out 1", ""),
        ("--local-ranks-filter 1", "out 1", "err 1"),
        ("--local_ranks_filter=0 --tee=3", "[default0]:out 0", "[default0]:err 0"),
    ],
)
def test_flags_choose_what_the_console_shows_and_files_keep_all(run, flags, out, err):
    job = run("-n", 2, *flags.split(), *BOTH_STREAMS)
    assert (",".join(lines(job.stdout)), ",".join(lines(job.stderr))) == (out, err)
    for rank in 0, 1:
        assert lines(kept(job, f"rank-{rank}.0.log").read_text()) == [f"err {rank}", f"out {rank}"]


def test_tee_marks_every_line_of_one_write(run):
    assert run("--tee", 1, "printf", r"a\n\nb").stdout == "[default0]:a\n[default0]:\n[default0]:b\n"


def assert_flood_was_kept(job):
    assert job.wait_event("finished")["status"] == 0
    assert kept(job, "rank-0.0.log").read_bytes().count(b"\n") == FLOOD_LINES


def test_a_reader_that_has_gone_does_not_stop_the_job(start):
    job = start(*shell(f"await go; {FLOOD}"), stdout=subprocess.PIPE)
    job.process.stdout.close()
    (job.folder / "go").touch()
    assert_flood_was_kept(job.finish())


def test_closed_descriptors_do_not_stop_the_job(run):
    assert_flood_was_kept(run(*shell(FLOOD), preexec_fn=lambda: os.closerange(0, 3)))


def test_a_full_disk_does_not_stop_the_job(run):
    with open("/dev/full", "wb") as full:
        assert_flood_was_kept(run(*shell(FLOOD), stdout=full))


def test_an_event_that_is_cut_short_does_not_spoil_the_next(start):
    job = start(FAULTY, ENDLESS)
    job.wait_event("running")
    ctl(job, "pause")
    (path,) = job.folder.glob("logs/*/*/events.jsonl")
    with path.open("a") as file:
        file.write("\n" * 100_000)  # The limit is to strike no other file.
    limits = resource.prlimit(job.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(job.process.pid, resource.RLIMIT_FSIZE, (path.stat().st_size + 5, limits[1]))
    ctl(job, "resume")
    job.wait_event("ordered", 2)
    resource.prlimit(job.process.pid, resource.RLIMIT_FSIZE, limits)
    (job.folder / "enough").touch()
    job.finish()
    cut, last = path.read_text().splitlines()[-2:]
    assert cut == '{"ver' and json.loads(last)["event"] == "finished"


def test_a_reader_that_never_reads_does_not_stop_the_job(start):
    job = start("--shutdown-timeout", 0, *shell(FLOOD), stdout=subprocess.PIPE)
    with job.process.stdout:
        assert_flood_was_kept(job.finish())
    [message] = messages(job)
    assert "is not being read" in message


def test_a_reader_that_comes_back_gets_whole_lines_and_the_new_ones(start):
    job = start(
        *shell(f"{FLOOD}; touch flooded; await go; while :; do echo later; sleep 0.01; done"),
        stdout=subprocess.PIPE,
    )
    job.wait_for((job.folder / "flooded").exists, "the end of the flood")
    (job.folder / "go").touch()
    with job.process.stdout as reader:
        assert {
            len(line) for line in iter(reader.readline, b"later\n") if line or pytest.fail("no new line")
        } == {51}


def test_a_reader_that_is_slower_than_the_job_loses_nothing(start):
    job = start("--tee", 1, *shell(FLOOD), stdout=subprocess.PIPE, bufsize=0)
    with job.process.stdout as reader:
        count = sum(piece.count(b"\n") for piece in iter(lambda: reader.read(64), b""))
    assert (count, job.finish().stderr) == (FLOOD_LINES, "")


def test_a_filter_that_the_shell_started_gets_all_output(tmp_path):
    """Bash makes such a filter a child of `keel run`, which must not take it for a rank's leftover."""
    command = f"exec {KEEL} run seq 1000 > >(wc -l)"
    result = subprocess.run(
        ["bash", "-c", command], cwd=tmp_path, env=clean_environment(), capture_output=True, timeout=DEADLINE
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"1000\n", b"")
