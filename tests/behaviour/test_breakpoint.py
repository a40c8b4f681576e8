import os
import select
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

SCRIPT = """
import os, sys, time
from granules import Runtime

def member(ctx):
    value = 10 + ctx.index
    breakpoint()
    value += 100
    return ctx.allreduce(value)

def lone(ctx):
    value = 10 + ctx.index
    breakpoint()
    value += 100
    ctx.report(value)

with Runtime(nodes=2, transport={transport!r}, node_timeout=1) as rt:
    {action}
assert sys.breakpointhook is sys.__breakpointhook__
"""


def leave_the_breakpoints_line(say):
    if sys.version_info >= (3, 13):  # before that, pdb stops at the next line
        say("next")


@contextmanager
def terminal(tmp_path, transport, action):
    """Gives a function that types a line, and returns what is shown up to some text."""
    (script := tmp_path / "app.py").write_text(SCRIPT.format(transport=transport, action=action))
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        [sys.executable, script], stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True
    )

    def say(line, until="(Pdb) "):
        os.write(ours, b"" if line is None else f"{line}\n".encode())
        shown = ""
        while until not in shown:
            assert select.select([ours], [], [], 20)[0], shown
            shown += os.read(ours, 4096).decode()
        return shown

    try:
        yield say
        assert process.wait(20) == 0
    finally:
        with process:
            process.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.posix("a pseudo-terminal")
def test_instances_get_the_prompt_in_turn_and_no_round_times_out_meanwhile(tmp_path, transport):
    if transport not in ("inproc", "shm", "shared_memory", "tcp"):
        pytest.skip("the program in the terminal starts its own nodes")
    action = "print('got', sorted(rt.submit(lone, instances=2, timeout=0.4).result()))"
    with terminal(tmp_path, transport, action) as say:
        first = int("lone[1]" in say(None))
        time.sleep(3 if transport == "shm" else 0.5)  # past the node's timeout, or the round's
        assert f"1{first}\r\n" in say("p value")
        assert "threading" not in say("where")
        leave_the_breakpoints_line(say)
        assert "ctx.report(value)" in say("next")
        say("value = 7")
        assert "--Return--" in say("step")
        assert f"lone[{1 - first}] on node" in say("continue")
        assert f"got [7, {111 - first}]" in say("continue", until="]\r\n")


@pytest.mark.posix("a pseudo-terminal")
def test_a_member_that_steps_into_a_collective_lets_the_next_have_the_prompt(tmp_path):
    with terminal(tmp_path, "shm", "print('got', rt.bsp(member, size=2))") as say:
        say(None)
        leave_the_breakpoints_line(say)
        say("next")
        assert "has stopped" in say("next")
        assert "--Return--" in say("continue")
        assert "got [221, 221]" in say("next", until="]\r\n")


@pytest.mark.posix("a pseudo-terminal")
def test_closing_the_runtime_ends_an_open_prompt(tmp_path):
    action = "rt.submit(lone)\n    while not os.path.exists(__file__ + '.end'): time.sleep(0.01)"
    with terminal(tmp_path, "shm", action) as say:
        say(None)
        (tmp_path / "app.py.end").touch()


@pytest.mark.parametrize("transport", ["inproc", "shm"])
def test_without_a_terminal_the_task_warns_and_goes_on(host, transport):
    process = host(SCRIPT.format(transport=transport, action="print(rt.submit(lone).result())"))
    assert process.stdout.readline() == "[110]\n"
    errors = process.communicate(timeout=20)[1]
    assert "lone[0] on node" in errors and "script.py:13" in errors
    assert ("on Windows" if os.name == "nt" else "no terminal") in errors
