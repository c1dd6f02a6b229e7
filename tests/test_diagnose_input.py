"""What `keel diagnose` and `keel parse` take and print: forms of input, limits, users' rules, the page."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import re
import resource
import tarfile
import zipfile
from html.parser import HTMLParser

import pytest
from diagnosing import Ascend, diagnose, failed, keel, kernel, raised, steps, verdict, watchdog, write
from harness import ROOT

LINES = [*steps(1), *raised(1, "OSError: [Errno 28] No space left on device"), watchdog(0), failed(1)]
TEXT = "\n".join(LINES) + "\n"
DATA = TEXT.encode()
FULL = ("disk-full", [1])


def tar(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zipped(members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return packed.getvalue()


FORMS = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "no-last-newline": TEXT[:-1],
    "colour": TEXT.replace("space", "\x1b[1;31mspace\x1b[0m").replace("[rank", "\x1b[36m[rank"),
    "progress-bar": TEXT.replace("[rank1]", "\r 9%|#| 9/99 [00:01<00:09]\r10%|#| 10/99 [00:01<00:09][rank1]"),
    "invalid-utf-8": DATA.replace(b"OSError", b"\xff\xc3 OSError"),
    "no-break-spaces": TEXT.replace(" ", "\xa0").replace("OSError", "© OSError"),
    "utf-8-mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be-unmarked": TEXT.encode("utf-16-be"),
    "hole": bytes(200_000) + DATA,
    "prefixes": [
        f"[pod/a/b] 2025-03-01T10:00:00.1Z 0: (Worker pid={7 + ('rank1' in line)}) {line}" for line in LINES
    ],
    "gzip": gzip.compress(DATA),
    "bzip2": bz2.compress(DATA),
    "xz": lzma.compress(DATA),
    # Python packs neither of these: each is one frame with one stored block.
    "zstd": bytes.fromhex("28b52ffd0058") + (len(DATA) << 3 | 1).to_bytes(3, "little") + DATA,
    "lz4": bytes.fromhex("04224d18604082") + (len(DATA) | 1 << 31).to_bytes(4, "little") + DATA + bytes(4),
    "nested": zipped({"a.tgz": tar({"../x/train.log.gz": gzip.compress(TEXT.encode("utf-16"))})}),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_changes_nothing(tmp_path, form):
    found = diagnose(write(tmp_path, {"saved": FORMS[form]}))
    assert (found["class"], found["root_ranks"], found["evidence"][0]["line"]) == (*FULL, 5)
    assert found["not_read"] == []
    assert os.listdir(tmp_path) == ["saved"]


def test_standard_input():
    assert verdict(input=DATA) == verdict("-", input=gzip.compress(DATA)) == FULL


def test_what_was_not_read_is_listed(tmp_path):
    nested = DATA
    for _ in range(5):
        nested = tar({"inner": nested})
    cut = gzip.compress(os.urandom(200_000).hex("\n", 40).encode())[:-5000]
    files = {
        "a.log": TEXT,
        "core": b"\x7fELF" + bytes(99),
        "cut.gz": cut,
        "deep.tgz": nested,
        "long.log": "x" * 300_000,
    }
    write(tmp_path, files)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to("nowhere")
    found = diagnose(".", cwd=tmp_path)
    reasons = {entry["file"].split("/")[1]: entry["reason"] for entry in found["not_read"]}
    assert found["class"] == "disk-full"
    assert sorted(reasons) == ["core", "cut.gz", "dangling", "deep.tgz", "long.log", "pipe"]
    assert "nested more than 4" in reasons["deep.tgz"] and "16 KiB" in reasons["long.log"]


def test_an_error_in_an_endless_line_is_found(tmp_path):
    assert verdict(write(tmp_path, {"a.log": "." * 500_000 + LINES[4] + "." * 500_000})) == FULL


def test_expansion_is_cut_short(tmp_path):
    bomb = bz2.compress(DATA) + bz2.compress(bytes(8 << 20)) * 5000
    found = diagnose(write(tmp_path, {"bomb.bz2": bomb}))
    assert found["class"] == "disk-full"
    assert "expands more than 500 times" in found["not_read"][0]["reason"]


def test_a_large_log_is_read_in_pieces_with_the_same_result(tmp_path):
    filler = 700_000
    write(tmp_path, {"big.log": ("x" * 59 + "\n") * filler + TEXT + "y" * 59 + "\n"})
    found = diagnose(tmp_path, "--threads", 3)
    assert found == diagnose(tmp_path, "--threads", 1)
    assert (found["evidence"][0]["line"], found["read"]["lines"]) == (filler + 5, filler + len(LINES) + 1)


def test_a_cause_survives_a_flood_of_different_errors(tmp_path):
    flood = "".join(
        f"n1:{pid}:1 [0] NCCL WARN Connection closed by remote peer{' ' * 300}.\n"
        for pid in range(1000, 160_000)
    )
    found = diagnose(write(tmp_path, {"a.log": flood + TEXT}))
    assert (found["class"], found["root_ranks"]) == FULL
    assert "too many different errors" in found["notes"][0]


def test_more_servers_than_descriptors(tmp_path):
    write(
        tmp_path,
        {f"node{n}/out": [watchdog(n)] if n != 217 else steps(1, label="[rank217]:") for n in range(300)},
    )
    found = diagnose(tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80)))
    assert (found["root_ranks"], found["root_hosts"], found["not_read"]) == ([217], ["node217"], [])


FAULT = {"version": 1, "job": "j1", "time": 1.5, "event": "fault", "kind": "killed", "ranks": [1]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "cannot read nowhere"),
        (["empty"], "found no log"),
        (["a.log", "--jsno"], "--json"),
        (["a.log", "--html"], "needs a value"),
        (["a.log", "--html", "nowhere/a.html"], "cannot write"),
        (["--html", "a.log", "bad.json"], "would overwrite a.log"),
        (["a.log", "-j"], "--help lists the flags"),
        (["a.log", "--threads=0"], "1 to 1024"),
        (["a.log", "--rules", "a.log"], "a.log:1: a rule file starts with"),
        (["a.log", "--rules", "empty"], "empty is empty: a rule file starts with"),
        (["a.log", "--rules", "new.rules"], "this Keel reads format 1"),
        (["a.log", "--rules", "bad.rules"], "bad.rules:3: {rnk} is no field"),
        (["a.log", "--rules", "bad.json"], 'A: "regex.in" must be'),
        (["a.log", "--ignore", "bad.json"], "blacklist"),
        (["new.keel"], "a format that this Keel does not read"),
        (["spread.json"], "each must be a line of its own"),
        (["list.json"], "each must be a line of its own"),
    ],
)
def test_what_cannot_be_done(tmp_path, words, message):
    files = {
        "a.log": TEXT,
        "empty": "",
        "new.rules": "keel-rules 2",
        "bad.json": '{"A": {}}',
        "new.keel": '{"keel-parse":2}\n',
        "spread.json": json.dumps(FAULT, indent=2),
        "list.json": json.dumps([FAULT]),
    }
    write(tmp_path, files | {"bad.rules": ["keel-rules 1", "cause a", "match abc {rnk}"]})
    done = keel("diagnose", *words, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr.decode()
    assert (tmp_path / "a.log").read_text() == TEXT


def test_a_users_rule(tmp_path):
    rules = [
        "keel-rules 1",
        "cause site.store data-io",
        "  match store {lost|gone} on rank {rank}",
        "  advice Call Sam.",
    ]
    write(
        tmp_path,
        {"site.rules": "\r\n".join(rules).encode("utf-16"), "a.log": ["store gone on rank 5", watchdog(0)]},
    )
    found = diagnose("a.log", "--rules", "site.rules", cwd=tmp_path)
    assert (found["class"], found["root_ranks"], found["advice"]) == ("data-io", [5], "Call Sam.")


def test_a_rule_that_was_copied_from_a_page_or_a_terminal(tmp_path):
    line = "\x1b[31mstore\u00a0gone\x1b[0m on rank"
    rules = ["keel-rules 1", "cause\u00a0site.store data-io", f"\u00a0 match {line} {{rank}}"]
    write(tmp_path, {"site.rules": rules, "a.log": [f"{line} 5", watchdog(0)]})
    assert verdict("a.log", "--rules", "site.rules", cwd=tmp_path) == ("data-io", [5])


def test_faultdiags_rules_and_their_effects(tmp_path):
    entity = {
        "attribute.cause_en": "Pool {full}",
        "attribute.suggestion_en": ["Wait.", "Retry.\nAsk."],
        "source_file": "OS",
    }
    entity |= {"regex.in": [["pool*", "{full}"], ["never"]], "rule": [{"dst_code": "errno.no-space"}]}
    write(
        tmp_path, {"site.json": json.dumps({"SITE_01": entity}), "a.log": TEXT, "b.log": "pool* 3 is {full}"}
    )
    found = diagnose("a.log", "b.log", "--rules=site.json", cwd=tmp_path)
    assert (found["rule"], found["cause"], found["advice"]) == ("SITE_01", "Pool {full}", "Wait. Retry. Ask.")


@pytest.mark.parametrize(
    "ignores", ["# ours\n  No space left  \n", "No\u00a0space", '{"blacklist": [["device", "Errno 28"]]}']
)
def test_ignore_lists(tmp_path, ignores):
    write(tmp_path, {"ignore": ignores, "a.log": TEXT})
    assert verdict("a.log", "--ignore", "ignore", cwd=tmp_path) == ("unknown", [1])


def test_parse_files_stand_for_the_logs(tmp_path):
    job = Ascend()
    job.join()
    for rank in 0, 1, 3:
        job.time_out(rank)
    for step in range(5000):
        job.log(2, 1, f"ordinary line {step}", "INFO")
    write(tmp_path, job.files)
    for worker, name in enumerate("ab"):
        done = keel("parse", "process_log", "--host", f"npu-{name}", cwd=tmp_path / f"worker-{worker}")
        write(tmp_path, {f"parsed/{name}": done.stdout})
        assert len(done.stdout) < 5000
    found = diagnose(tmp_path / "parsed")
    assert (found["root_ranks"], found["root_hosts"]) == ([2], ["npu-b"])
    write(tmp_path, {"parsed/b": done.stdout.rpartition(b'{"end"')[0]})
    assert "cut short" in diagnose(tmp_path / "parsed")["not_read"][0]["reason"]


MARKUP = "</pre></title><script>alert(1)</script><img src=x onerror=alert(2)>\"'&amp;"


def test_log_text_cannot_steer_the_terminal(tmp_path):
    lines = [
        *raised(1, "KeyError: \x1b]0;title\x07\x9b2J\u202e\x08 " + "long " * 200),
        *map(watchdog, [0, 2, 3]),
        failed(1),
    ]
    screen = keel("diagnose", ".", cwd=write(tmp_path, {"a\x1b[2J.log": lines})).stdout.decode()
    assert screen.startswith("Culprit   rank 1\n")
    assert all(line.isprintable() and len(line) <= 120 for line in screen.split("\n"))
    assert screen.count("\n") <= 24


def test_log_text_stays_text_in_the_page(tmp_path):
    write(tmp_path, {"<b>/<i>.log": [*raised(1, f"KeyError: {MARKUP}"), watchdog(0), watchdog(2)]})
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(keel("diagnose", tmp_path, "--html", "-").stdout.decode())
    assert not {"script", "img", "i", "link"} & {tag for tag, _ in tags}
    assert {"timeline", "waits"} <= {attributes.get("id") for _, attributes in tags}
    assert f"[rank1]: KeyError: {MARKUP}" in texts


def test_a_flood_keeps_its_odd_lines_and_its_last(tmp_path):
    """Lines that differ in digits alone are mostly counted unread; those that matter must still be found."""
    flood = [watchdog(rank, seq=100 + n % 900, second=n) for n in range(1000) for rank in (0, 1, 3)]
    found = diagnose(write(tmp_path / "a", {"job.log": flood}))
    assert (found["class"], found["root_ranks"]) == ("collective-timeout", [2])
    late = write(tmp_path / "b", {"job.log": [*flood, watchdog(2, seq=100, second=0)]})
    assert verdict(late) == ("collective-timeout", [])

    parsed = keel("parse", tmp_path / "a", "-o", tmp_path / "a.keel")
    assert parsed.returncode == 0
    kept = (tmp_path / "a.keel").read_text()
    assert all(line in kept for line in flood[-3:]) and flood[-4] not in kept

    xids = [kernel("n1", f"NVRM: Xid (PCI:0000:5e:00): {xid}, pid=7") for xid in [*[50] * 500, 79, 50]]
    assert diagnose(write(tmp_path / "c", {"messages": xids}))["rule"] == "xid.off-bus"


def test_a_flood_of_impossible_dates_hides_no_real_one(tmp_path):
    line = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-{}T10:20:00 ***"
    lines = [*[line.format("99-99")] * 200, line.format("03-01")]
    assert diagnose(write(tmp_path, {"job.log": lines}))["rule"] == "slurm.cancelled"


def shapes_of_floods():
    """Each built-in rule's example, with the same number of digits in the same places."""
    rules = "".join(path.read_text() for path in sorted((ROOT / "rules").glob("*.rules")))
    return [line for line in re.findall(r"(?m)^  example (.*)$", rules) if re.search(r"\d", line)]


def flood_of(shapes, rng, lines):
    def vary(match):
        chance = 0.5 if match.start() % 3 == 0 else 0.02
        return "".join(rng.choices("0129", k=len(match[0]))) if rng.random() < chance else match[0]

    end = rng.choice(["\n", "\r\n"])
    variants = [re.sub(r"\d+", vary, rng.choice(shapes)) + end for _ in range(lines // 10)]
    return "".join(rng.choices([*variants, *(f"{step}{end}" for step in steps(1, 9))], k=lines))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 12))])
def test_counting_repeats_keeps_what_reading_them_would(tmp_path, seed):
    """With an ignore-list every line has to be read, so that is the reference."""
    rng, shapes = random.Random(seed), shapes_of_floods()
    floods = {f"logs/{n}.log": flood_of(rng.sample(shapes, 12), rng, 6000) for n in range(12)}
    write(tmp_path, {**floods, "ignore": "no line has this\n"})
    for name, words in ("counted", []), ("read", ["--ignore", "ignore"]):
        assert keel("parse", "logs", "--threads=1", "-o", name, *words, cwd=tmp_path).returncode == 0
    assert (tmp_path / "counted").read_text().splitlines() == (tmp_path / "read").read_text().splitlines()
