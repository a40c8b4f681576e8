import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from granules import Checkpoint, CheckpointError, GranulesError, Runtime
from granules_apps.execute import execute

pytestmark = pytest.mark.posix("process groups")

EXEC = [sys.executable, "-m", "granules_apps", "exec"]
# A child, a grandchild, and an orphan in a session of its own.
FAMILY = """sleep 300 & a=$!; (setsid sleep 300 & echo $! > "$1.new")
echo $$ $a >> "$1.new"; mv "$1.new" "$1.pids"; """


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rt():
    with Runtime(nodes=2) as runtime:
        yield runtime


@pytest.fixture(params=["nodes", "no nodes"])
def anywhere(request):
    return request.getfixturevalue("rt") if request.param == "nodes" else None


def script(text):
    Path("script").write_text(text)
    return "sh script {}"


def survivors(name):
    found = []
    for pid in Path(f"{name}.pids").read_text().split():
        try:
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
        except psutil.NoSuchProcess:
            continue
    return found


def nodes_of(host):
    return psutil.Process(host.pid).children()


def test_a_name_is_neither_code_nor_an_option(anywhere):
    names = ["a b", "$(touch hit)", "; touch hit", "it's", "-n", "--help", "-", "{}", "*", "x\ny"]
    names.append("\udcff")
    for number, name in enumerate(names):
        Path(name).write_text(str(number))
    for command in "cat {}", "cat", """sh -c 'cat "$1"' sh {}""":
        outcomes = []
        assert execute(command, names, anywhere, finished=outcomes.append) == {}
        assert {o.file: int(o.stdout) for o in outcomes} == {n: i for i, n in enumerate(names)}
    assert not Path("hit").exists()


def test_a_command_that_cannot_work_is_refused_before_any_runs():
    for command, cause in [
        ("no-such-program {}", "no-such-program: no such program"),
        ("", "empty"),
        ("LC_ALL=C sort {}", "write env before LC_ALL=C"),
        ("ls ~/out/{}", "has ~, but no shell reads it"),
        ("cat '{}", "no closing quotation"),
        ("sort {} > {}.out", "no shell reads it"),
        ("sh -c 'cat {}'", "would read a file's name as code"),
        ("env bash -eo pipefail -c 'cat {}'", "would read a file's name as code"),
        ("sh -c", "would read a file's name as code"),
    ]:
        with pytest.raises(GranulesError, match=cause):
            execute(command, ["a"])


def test_free_workers_take_all_the_rest_while_one_is_busy(anywhere):
    command = script('case $1 in slow) until [ -e 19 ]; do sleep 0.02; done;; *) : > "$1";; esac')
    assert execute(command, ["slow", *map(str, range(20))], anywhere, jobs=2, timeout=30) == {}


def test_as_many_run_at_once_as_jobs_says(anywhere):
    command = script(': > "$1.on"; until [ $(ls *.on | wc -l) = 6 ]; do sleep 0.02; done')
    assert execute(command, list("abcdef"), anywhere, jobs=6, timeout=30) == {}


def test_a_failure_is_tried_again_and_only_the_last_output_is_kept(anywhere):
    command = script('echo x >> "$1"; n=$(wc -l < "$1"); echo $n; [ $n -ge "$1" ]')
    outcomes = []
    failures = execute(command, ["1", "3", "4"], anywhere, retries=2, finished=outcomes.append)
    assert failures == {"4": "exit status 1"}
    got = {outcome.file: (outcome.attempts, int(outcome.stdout)) for outcome in outcomes}
    assert got == {"1": (1, 1), "3": (3, 3), "4": (3, 3)}


def test_outputs_stay_apart_and_failures_are_listed():
    command = script(
        "echo $1; sleep 0.05; seq 30000; echo $1 > /dev/stdout; case $1 in b) echo oh >&2; exit 3;;"
        " c) kill -9 $$;; esac"
    )
    done = subprocess.run([*EXEC, command, *"abcd", "--jobs", "4"], capture_output=True, text=True)
    numbers = "".join(f"{n}\n" for n in range(1, 30001))
    assert sorted(done.stdout.replace(numbers, "").split("\n")) == ["", *"aabbccdd"]
    assert re.fullmatch(r"((.)\n-\2\n){4}", done.stdout.replace(numbers, "-"))
    assert done.stderr.splitlines() == [
        "oh",
        "b: exit status 3",
        "c: killed by signal 9 (Killed)",
        "Error: 2 of 4 files failed",
    ]
    assert done.returncode == 1


def test_nothing_outlives_its_command_a_timeout_or_a_cancel(anywhere, eventually):
    command = script(FAMILY + '[ "$1" = quick ] || wait')
    assert execute(command, ["quick", "slow"], anywhere, timeout=1.5) == {
        "slow": "timed out after 1.5 s"
    }
    assert survivors("quick") == survivors("slow") == []

    def give_up(outcome):
        eventually(Path("other.pids").exists)
        assert len(survivors("other")) == 3
        raise LookupError

    with pytest.raises(LookupError):
        execute(command, ["quick", "other"], anywhere, jobs=2, finished=give_up)
    assert survivors("other") == []


@pytest.mark.parametrize("options", [["--nodes", "1"], []])
@pytest.mark.parametrize(("end", "status"), [("ctrl-c", 130), ("host", -9), ("child", 1)])
def test_nothing_outlives_a_job_that_is_ended_by_force(end, status, options, eventually):
    command = [*EXEC, script(FAMILY + "wait"), "a", *options]
    with subprocess.Popen(command, stderr=PIPE) as host:
        eventually(Path("a.pids").exists)
        assert len(survivors("a")) == 3
        victim = nodes_of(host)[0] if end == "child" else host
        fatal = signal.SIGTERM if end == "child" and not options else signal.SIGKILL  # a reaper
        victim.send_signal(signal.SIGINT if end == "ctrl-c" else fatal)
        assert host.wait() == status
        eventually(lambda: not survivors("a"))
        assert b"Traceback" not in host.stderr.read()


def test_files_done_are_skipped_after_a_node_and_then_the_host_are_killed(eventually):
    text = "echo $1 >> log; case $1 in slow) until [ -e go ]; do sleep 0.02; done;; esac; echo $1"
    command = [*EXEC, script(text), "slow", *"abc", "--jobs", "2", "--nodes", "2"]
    command += ["--checkpoint", "saved", "--checkpoint-every", "0.05"]

    def runs():
        return Counter(Path("log").read_text().split())

    with subprocess.Popen(command, stdout=PIPE, text=True) as host:
        try:
            assert [host.stdout.readline() for _ in "abc"] == ["a\n", "b\n", "c\n"]
            eventually(lambda: runs()["slow"])
            nodes_of(host)[0].kill()
            eventually(lambda: runs()["slow"] == 2)
        finally:
            host.kill()
        assert host.stdout.read() == ""
    Path("go").touch()
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "slow\n")
    assert runs() == {"slow": 3, "a": 1, "b": 1, "c": 1}


def test_ctrl_c_saves_what_is_done(eventually):
    text = "echo $1 >> log; case $1 in slow) until [ -e go ]; do sleep 0.02; done;; esac; echo $1"
    command = [*EXEC, script(text), "a", "slow", "--jobs", "1", "--checkpoint", "saved"]
    Path("log").touch()
    with subprocess.Popen([*command, "--checkpoint-every", "600"], stdout=PIPE) as host:
        eventually(lambda: "slow" in Path("log").read_text())
        host.send_signal(signal.SIGINT)
        printed = host.stdout.read()
    Path("go").touch()
    assert (host.returncode, printed + subprocess.check_output(command)) == (130, b"a\nslow\n")
    assert Path("log").read_text().split() == ["a", "slow", "slow"]


def test_running_again_with_a_checkpoint_tries_only_what_failed(rt):
    command, saving = script('echo $1 >> log; [ -e "$1" ]'), Checkpoint("saved")
    for made, failed in ("a", "bc"), ("b", "c"), ("c", ""), ("d", ""):
        Path(made).touch()
        assert list(execute(command, list("abc"), rt, checkpoint=saving)) == list(failed)
    assert Counter(Path("log").read_text().split()) == {"a": 1, "b": 2, "c": 3}
    with pytest.raises(CheckpointError):
        execute("cat {}", list("abc"), rt, checkpoint=saving)


@pytest.mark.skipif(not shutil.which("velveth"), reason="the assembler velvet is not installed")
def test_velvet_assembles_each_transcript_from_its_reads(rt, data):
    records = (data / "fasta" / "input.fa").read_text().split(">")[1:]
    transcripts = {f"{n}.fa": "".join(r.splitlines()[1:]).upper() for n, r in enumerate(records)}
    for name, bases in transcripts.items():
        reads = (bases[at : at + 60] for at in range(0, len(bases) - 40, 3))
        Path(name).write_text("".join(f">{n}\n{read}\n" for n, read in enumerate(reads)))
    assert len(transcripts) == 19
    assert execute("velveth {}.out 31 -fasta {}", transcripts, rt) == {}
    assert execute("velvetg {}.out", transcripts, rt) == {}
    for name, bases in transcripts.items():
        contigs = Path(f"{name}.out/contigs.fa").read_text().split(">")[1:]
        longest = max(("".join(contig.splitlines()[1:]) for contig in contigs), key=len)
        complement = longest[::-1].translate(str.maketrans("ACGT", "TGCA"))
        assert longest in bases or complement in bases, name
        assert len(longest) > 0.9 * len(bases), name
