import pytest

from granules import GranulesError, Runtime
from granules.plugin import hookimpl


def test_a_broken_entry_point_is_named_and_the_other_plugins_load(host, tmp_path):
    info = tmp_path / "broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[granules]\naaa = broken_plugin\n")
    (tmp_path / "broken_plugin.py").write_text("raise RuntimeError('no good')")
    out, _ = host("""
        from granules import GranulesError, Runtime

        with Runtime(nodes=1) as rt:
            print(rt.bsp(lambda ctx: 1, size=1))
        try:
            Runtime(transport="pigeon")
        except GranulesError as error:
            print(error)
    """).communicate(timeout=60)
    result, error = out.splitlines()
    assert result == "[1]"
    assert "broken_plugin is broken: RuntimeError: no good" in error


def test_a_mistyped_transport_gets_a_suggestion():
    with pytest.raises(GranulesError, match="did you mean 'inproc'"):
        Runtime(transport="inprocc")


class Misspelt:
    @hookimpl
    def granules_dataset(self):
        return {}


class Raising:
    @hookimpl
    def granules_transports(self):
        raise KeyError("no")


class NoObserver:
    @hookimpl
    def granules_observers(self):
        return [17]


@pytest.mark.parametrize("broken", [Misspelt, Raising, NoObserver])
def test_a_plugin_with_a_bad_hook_is_named_and_breaks_no_other(broken, caplog, eventually):
    events = []

    class Good:
        @hookimpl
        def granules_observers(self):
            return [events.append]

        @hookimpl
        def granules_transports(self):
            return None

    with Runtime(nodes=1, transport="inproc", plugins=[broken(), Good()]) as rt:
        assert rt.bsp(lambda ctx: 1, size=1) == [1]
    eventually(lambda: len(events) == 2)
    (warning,) = caplog.messages
    assert warning.startswith(f"plugin {broken.__name__} is broken")
