import pytest

from granules import GranulesError, Runtime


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
