import importlib
import os
import sys

import pytest

from granules import Graph, Runtime, Schedule, Task


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A folder on the path, whose modules are forgotten after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def write(file, text):
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)
    os.utime(file, (1e9, 1e9))  # as for an edit within one second, which bytecode cannot tell
    importlib.invalidate_caches()


@pytest.fixture
def rt(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    with Runtime(nodes=1) as runtime:
        yield runtime


def test_nodes_follow_variables_that_are_set_changed_and_removed(rt, monkeypatch):
    with rt.executor() as pool:
        for ask in lambda: pool.submit(os.getenv, "REGION").result(), lambda: rt.bsp(region)[0]:
            for value in "north", "south", None:
                monkeypatch.setenv("REGION", value) if value else monkeypatch.delenv("REGION")
                assert ask() == value


def region(ctx):
    return os.getenv("REGION")


def test_an_executor_follows_a_reload_and_an_older_job_keeps_its_own_classes(rt, folder):
    source = (
        "import granules\n"
        "class Point: pass\n"
        "def version(): return {}\n"
        "def send(ctx): ctx.emit(Point())\n"
        "def take(ctx):\n"
        "    for point in ctx.receive(): ctx.report((isinstance(point, Point), version()))\n"
    )
    write(folder / "own_points.py", source.format(1))
    module, graph = importlib.import_module("own_points"), Graph()
    graph.connect(
        graph.add(module.send, schedule=Schedule(every=60, count=1)), graph.add(module.take)
    )
    job = rt.submit(graph)
    with rt.executor() as pool:
        write(folder / "own_points.py", source.format(2))
        importlib.reload(module)
        assert pool.submit(module.version).result() == 2
    job.wake("send")
    assert job.result(20) == [(True, 1)]


def test_nodes_follow_a_reloaded_module_and_running_jobs_keep_the_old_one(rt, folder):
    write(folder / "own_rate.py", "RATE = 1")
    write(
        folder / "own_user.py",
        "import granules, own_rate\n"
        "class Service(granules.Task):\n"
        "    schedule = granules.Schedule(every=60)\n"
        "    def rate(self): return own_rate.RATE\n",
    )
    user, jobs = importlib.import_module("own_user"), []
    for rate in 1, 2, 3:
        write(folder / "own_rate.py", f"RATE = {rate}")
        importlib.reload(user.own_rate)
        jobs.append(rt.submit(user.Service()))
    assert [job.call("Service", "rate").result() for job in jobs] == [1, 2, 3]


def test_an_edit_that_the_host_has_not_loaded_reaches_no_node(rt, folder):
    write(folder / "own_task.py", "def task(ctx): return 'loaded'")
    module = importlib.import_module("own_task")
    rt.bsp(lambda ctx: None, size=1)
    write(folder / "own_task.py", "def task(ctx): return 'half edited")
    assert rt.bsp(module.task, size=1) == ["loaded"]


def test_nodes_follow_the_order_of_the_path_and_what_has_left_it(rt, folder, monkeypatch):
    first, second = str(folder / "first"), str(folder / "second")
    for entries in [first, second], [second, first], [first]:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", entries + sys.path)
            (path,) = rt.bsp(lambda ctx: sys.path, size=1)
        assert [entry for entry in path if entry in (first, second)] == entries


def test_a_module_that_sets_a_signal_handler_can_be_imported_by_a_task(rt, folder):
    write(folder / "own_signal.py", "import signal\nsignal.signal(signal.SIGUSR2, print)\nOK = 1")
    assert rt.bsp(lambda ctx: importlib.import_module("own_signal").OK, size=1) == [1]


@pytest.mark.parametrize(
    ("leave", "status"), [(lambda: sys.exit(3), 3), (lambda: None, 0), (lambda: 1 / 0, 1)]
)
def test_a_forked_child_ends_where_it_leaves_the_users_code(rt, leave, status):
    def fork():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return leave()

    class Forker(Task):
        def setup(self, ctx):
            self.first = fork()

        def run(self, ctx):
            if (second := fork()) is not None:
                ctx.report((self.first, second))

    assert rt.submit(Forker()).result(20) == [(status, status)]
    with rt.executor() as pool:
        assert pool.submit(fork).result(20) == status


def test_each_library_is_capped_unless_the_user_has_chosen_for_it(monkeypatch):
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS"
    for name in names:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "77")
    monkeypatch.setenv("POLARS_MAX_THREADS", "78")
    with Runtime(nodes=1) as rt:
        found = rt.bsp(lambda ctx: list(map(os.getenv, names)), size=1)
        assert found == [["77", None, str(rt.cores), "78"]]
