import logging
import time

import pytest

from granules import Cancelled, Checkpoint, Runtime, Schedule, Task
from granules_apps import jobs


@pytest.mark.parametrize("again", [False, True])
def test_ctrl_c_waits_for_a_slow_checkpoint_unless_it_comes_again(
    again, eventually, tmp_path, monkeypatch
):
    running, go = tmp_path / "running", tmp_path / "go"

    class Slow(Task):
        schedule = Schedule(every=0.01)

        def run(self, ctx):
            running.touch()
            while not go.exists():
                time.sleep(0.01)

    def on_warning(record):
        if "Press Ctrl-C again" in record.getMessage():
            if again:
                raise KeyboardInterrupt
            go.touch()

    monkeypatch.setattr(jobs, "PATIENCE", 0.05)
    monkeypatch.setattr(logging.getLogger("granules"), "filters", [on_warning])
    with Runtime(nodes=1) as rt:
        saving = Checkpoint(tmp_path / "saved", every=600)
        job = rt.submit(Slow(), checkpoint=saving)
        with pytest.raises(KeyboardInterrupt), jobs.attending(job, saving):
            eventually(running.exists)
            raise KeyboardInterrupt
        go.touch()
        if again:
            with pytest.raises(Cancelled):
                job.result()
        else:
            assert job.state == "suspended"
