import gzip
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from granules import Checkpoint, CheckpointError, DatasetError, Runtime
from granules_apps.graph import UNREACHED, analyse
from granules_apps.graph.algorithms import PageRank

GRAPH = [sys.executable, "-m", "granules_apps", "graph"]
CLEAN = "1 2 0.5\n2 3 1.25\n1 3 2\n7 3 1\n"
MARKET = "%%MatrixMarket matrix coordinate real symmetric\n% a remark\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rt():
    with Runtime(nodes=3, transport="inproc") as runtime:
        yield runtime


def save(text, name="edges.txt"):
    Path(name).write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())
    return name


def as_dict(result):
    return dict(zip(result.vertices.tolist(), result.values.tolist(), strict=True))


def test_the_graphalytics_examples_are_reproduced(rt, data):
    for kind, source in ("directed", 1), ("undirected", 2):
        stem = data / "graphs" / f"example-{kind}"
        for name, suffix, options in [
            ("pagerank", "PR", {"iterations": 2}),
            ("bfs", "BFS", {"source": source}),
            ("sssp", "SSSP", {"source": source}),
            ("wcc", "WCC", {}),
        ]:
            options |= {"vertices": f"{stem}.v", "undirected": kind == "undirected"}
            result = analyse(name, f"{stem}.e", rt, **options)
            expected = np.loadtxt(f"{stem}-{suffix}")
            np.testing.assert_allclose(np.c_[result.vertices, result.values], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("kind", "room"), [("sparse", 1000), ("gaps", 300), ("gaps", 100), ("names", 1000)]
)
def test_a_random_graph_agrees_with_plain_loops_however_many_hold_it(rt, monkeypatch, kind, room):
    monkeypatch.setattr("granules_apps.graph.layout.MOST_EDGES", room)
    rng = np.random.default_rng(0)
    ids = {
        "sparse": rng.integers(0, 2**64, 300, np.uint64).tolist(),
        "gaps": (rng.permutation(500)[:300] - 50).tolist(),
        "names": [f"é{number}" for number in range(300)],
    }[kind]
    edges = [(ids[a], ids[b], rng.integers(9) / 7) for a, b in rng.integers(0, 290, (450, 2))]
    edges += [(a, b, rng.random()) for a, b, _ in edges[:50]]
    path, source = save("".join(f"{a}\t{b}\t{w}\n" for a, b, w in edges)), edges[0][0]
    vertices = save("\n".join(map(str, ids)), "vertices.txt")

    hops = dict.fromkeys(ids, UNREACHED) | {source: 0}
    distances = dict.fromkeys(ids, np.inf) | {source: 0}
    labels, ranks = {v: v for v in ids}, dict.fromkeys(ids, 1 / 300)
    degrees = {v: sum(a == v for a, _, _ in edges) for v in ids}
    for _ in range(200):
        dangling = sum(ranks[v] for v in ids if not degrees[v])
        old, ranks = ranks, dict.fromkeys(ids, (0.15 + 0.85 * dangling) / 300)
        for a, b, weight in edges:
            ranks[b] += 0.85 * old[a] / degrees[a]
            hops[b] = min(hops[b], hops[a] + 1)
            distances[b] = min(distances[b], distances[a] + weight)
            labels[a] = labels[b] = min(labels[a], labels[b])

    def ours(name, **options):
        return as_dict(analyse(name, path, rt, vertices=vertices, **options))

    assert ours("pagerank") == pytest.approx(ranks, rel=1e-7)
    assert ours("bfs", source=source) == hops
    assert ours("sssp", source=source) == distances
    assert ours("wcc") == labels

    both = save("".join(f"{a} {b} {w}\n{b} {a} {w}\n" for a, b, w in edges), "both.txt")
    for name in "bfs", "sssp":
        twice = analyse(name, both, rt, vertices=vertices, source=source)
        assert ours(name, source=source, undirected=True) == as_dict(twice)


def test_a_long_chain_takes_one_round(rt):
    chain = np.random.default_rng(0).permutation(5000)
    np.savetxt("edges.txt", np.c_[chain[:-1], chain[1:]], "%d")
    result = analyse("wcc", "edges.txt", rt)
    assert result.values.tolist() == [0] * 5000
    hops = analyse("bfs", "edges.txt", rt, source=chain[0])
    assert np.array_equal(hops.values[chain], np.arange(5000))
    assert result.iterations == hops.iterations == 1


def test_vertices_may_have_names_however_the_file_is_saved(rt):
    clean = "ann bob 0.5\nbob C# 1.25\nann C# 2\n007 C# 1\n"
    commas = clean.replace(" ", ",")
    for text in [
        clean,
        clean.replace(" ", "\t").replace("\n", "\r\n"),
        clean.replace(" ", "   ").replace("\n", " # note\n\n# a remark\n "),
        clean.replace(".", ","),
        clean.replace(" ", ";").replace(".", ","),
        "\ufeffSource,Target,Weight\n" + clean.replace(" ", ", ") + ",,\n",
        "Friends\n\nperson,friend,km\n" + commas,
        "Roads of 2024\nfrom to km\n" + clean,
        re.sub(r"([^,\n]+)", r'"\1"', commas),
        re.sub(r"(\S+) (\S+) (\S+)", r"\3|\2|\1", "from to weight\n" + clean),
        "# to from km\n" + re.sub(r"(\S+) (\S+) ", r"\2 \1 ", clean),
    ]:
        result = analyse("sssp", save(text), rt, source="ann")
        assert as_dict(result) == {"007": np.inf, "C#": 1.75, "ann": 0, "bob": 0.5}, text


def test_what_names_leave_in_doubt_is_refused_until_an_option_settles_it(rt):
    for text, cause, options, vertices in [
        ("who,whom\na,b\n", "line 1: 'who' and 'whom' could be", {"header": True}, "a b"),
        ("x y\na b\n", "pass header=True or header=False", {"header": False}, "a b x y"),
        ("a b\nb c\n#d a\n", "line 3: '#d a' could be a comment", {"names": True}, "#d a b c"),
        ("1 2\n" * 99 + "2 x\n", "line 100: .* pass names=True", {"names": True}, "1 2 x"),
    ]:
        with pytest.raises(DatasetError, match=cause):
            analyse("wcc", save(text), rt)
        assert analyse("wcc", "edges.txt", rt, **options).vertices.tolist() == vertices.split()
    with pytest.raises(DatasetError, match="line 3: an edge needs a source and a target"):
        analyse("wcc", save("a,b\nb,c\nc,\n"), rt)
    with pytest.raises(DatasetError, match="the source 'x' is no vertex"):
        analyse("bfs", save(CLEAN), rt, source="x")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(DatasetError, match=r'pip install "granules\[graph\]"'):
        analyse("wcc", save(CLEAN))


def test_edge_lists_as_people_save_them_give_the_clean_result(rt):
    for name, text in [
        (
            "snap.txt",
            "# Nodes: 4\r\n# From\tTo\r\n" + CLEAN.replace(" ", "\t").replace("\n", "\r\n"),
        ),
        ("konect.txt", "% asym\n" + CLEAN.replace("\n", " 1700000000\n")),
        ("header.csv", "\ufeffsource,target,weight\n" + CLEAN.replace(" ", ", ") + ",,\n"),
        ("excel.csv", CLEAN.replace(" ", ";").replace(".", ",")),
        ("quoted.csv", re.sub(r"(\S+)", r'"\1"', CLEAN).replace(" ", ",")),
        ("loose.txt", "\n  " + CLEAN.replace("\n", "  # note\n\n").rstrip()),
        ("floats.txt", re.sub(r"\S+", lambda cell: f"{float(cell[0]):.18e}", CLEAN)),
        ("packed.txt.gz", CLEAN),
        ("titled.csv", "Roads of 2024\n\n" * 3 + "from,to,km\n" + CLEAN.replace(" ", ",")),
        ("spaces and decimal commas", CLEAN.replace(".", ",")),
        ("quoted decimal commas", '1,2,"0,5"\n2,3,"1,25"\n1,3,2\n7,3,1\n'),
        ("edge ids", "id,node1,node2,km\n0,1,2,0.5\n1,2,3,1.25\n2,1,3,2\n3,7,3,1\n"),
        ("pandas", ",x,y,z\n0,1,2,0.5\n1,2,3,1.25\n2,1,3,2\n3,7,3,1\n"),
        ("another order", 'n,Weight,Target,Source\n"a,9,9",0.5,2,1\nb,1.25,3,2\nc,2,3,1\nd,1,3,7'),
        ("names in a comment", "# to from km\n2 1 0.5\n3 2 1.25\n3 1 2\n3 7 1\n"),
        ("a comment that names nothing", "# to be checked\n" + CLEAN),
        ("joined.txt", CLEAN + CLEAN.replace(" ", ",")),
    ]:
        result = analyse("sssp", save(text, name), rt, source=1)
        assert as_dict(result) == {1: 0, 2: 0.5, 3: 1.75, 7: np.inf}, name
    assert as_dict(analyse("wcc", save("-5 4\n"), rt)) == {-5: -5, 4: -5}


def test_bad_input_is_named_with_its_line(rt):
    many = CLEAN * 5000
    for text, cause in [
        (many + "4\n" + many + "5\n", "line 20001: an edge needs a source and a target"),
        (many + "a b c\n" + many, "line 20001: a vertex must be a whole number, not 'a'"),
        ("1 2 1\nx y z\n", "line 2: a vertex must be a whole number, not 'x'"),
        ("1.5 2 1\n", "line 1: a vertex must be a whole number, not '1.5'"),
        ("1.23E+11 2 1\n", "line 1: a vertex must be a whole number"),
        ("1,,2,3\n", "line 1: a vertex must be a whole number, not ''"),
        (f"1 {2**64} 1\n", "does not fit in 64 bits"),
        (f"1 {2**63} 1\n1 -1 1\n", "both negative and above"),
        (many + "1 2 -3\n", "line 20001: the weight -3 is negative"),
        ("1 2 nan\n", "line 1: a weight must be a finite number"),
        ('1,2,"1,200"\n', "line 1: the weight '1,200' could be 1.2 or 1200"),
        ('1,"2,000",1\n', "line 1: a vertex must be a whole number, not '2,000'"),
        ("1 2\n", "line 1: the edge has no weight"),
        ("target,other,km\n0,1,2\n", "line 1: which of 'target, other, km' are an edge's ends"),
        ("%%MatrixMarket matrix array real general\n2 2\n1\n", "must hold a square matrix"),
        (MARKET + "2 2 2\n1 2 1\n", "has 1 entries, but states 2"),
        (MARKET + "2 2 1\n1 3 1\n", "the vertex 3 is not in 1 to 2"),
        ("# nothing\n", "has no edges"),
        ("", "has no edges"),
        ("0 2 1\n", "the source 1 is no vertex"),
    ]:
        with pytest.raises(DatasetError, match=re.escape(cause)):
            analyse("sssp", save(text), rt, source=1)
    with pytest.raises(DatasetError, match="the vertex 7 is not in v"):
        analyse("wcc", save(CLEAN), rt, vertices=save("1\n2\n3\n", "v"))


def test_the_command_prints_vertex_value_lines_or_one_line_of_error():
    def run(*arguments):
        done = subprocess.run([*GRAPH, *arguments], capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    path = save("1 2 0.5\n3 1 1\n")
    lines = "1 0.000000000000000e+00\n2 5.000000000000000e-01\n3 Infinity\n"
    assert run("sssp", path, "--source", "1") == (0, lines, "")
    error = "Error: edges.txt: the source 9 is no vertex of the graph\n"
    assert run("bfs", path, "--source", "9") == (1, "", error)
    assert run("bfs", path)[0] == 2
    lines = "New York\t0\ninfo\t1\n"
    assert run("bfs", save("New York,info\n"), "--source", "New York") == (0, lines, "")


def test_a_finished_checkpoint_gives_its_answer_again_but_not_for_changed_edges(rt):
    path, saving, seen = save(CLEAN), Checkpoint("saved"), []
    first = analyse("pagerank", path, rt, checkpoint=saving, progress=seen.append)
    assert seen[-1] == first.iterations
    assert as_dict(analyse("pagerank", path, rt, checkpoint=saving)) == as_dict(first)
    with pytest.raises(CheckpointError, match=r"edges\.txt"):
        analyse("pagerank", save(CLEAN + "3 1\n"), rt, checkpoint=saving)


def test_killing_a_node_and_then_the_host_changes_no_rank(eventually, monkeypatch):
    length, iterations = 100, 4000
    save("".join(f"{v} {v + 1}\n" for v in range(length)))
    command = [
        *GRAPH,
        "pagerank",
        "edges.txt",
        "--iterations",
        str(iterations),
        "--config",
        "two.toml",
    ]
    command += ["--checkpoint", "saved", "--checkpoint-every", "0"]
    save("nodes = 2\nthreads = 1\n", "two.toml")

    def two_more_checkpoints():
        for _ in range(2):
            known = set(Path("saved").glob("checkpoint-*[0-9]"))
            eventually(lambda known=known: set(Path("saved").glob("checkpoint-*[0-9]")) - known)

    with subprocess.Popen(command, stdout=subprocess.PIPE) as host:
        try:
            two_more_checkpoints()
            nodes = set(psutil.Process(host.pid).children())
            next(iter(nodes)).kill()
            eventually(lambda: set(psutil.Process(host.pid).children()) - nodes)
            two_more_checkpoints()
        finally:
            host.kill()
        assert host.stdout.read() == b""
    with Runtime(nodes=2, threads=1, transport="inproc") as rt:
        run = partial(analyse, "pagerank", "edges.txt", rt, iterations=iterations)
        expected, step, steps = as_dict(run()), PageRank.step, []
        monkeypatch.setattr(PageRank, "step", lambda *given: steps.append(1) or step(*given))
        assert as_dict(run(checkpoint=Checkpoint("saved"))) == expected
    assert 0 < len(steps) < 2 * iterations


def test_a_matrix_market_file_gives_all_its_vertices_and_both_ways_if_symmetric(rt):
    text = MARKET + "4 4 3\n2 1 0.5\n3 2 1\n4 4 3\n"
    assert as_dict(analyse("sssp", save(text), rt, source=1)) == {1: 0, 2: 0.5, 3: 1.5, 4: np.inf}
    text = MARKET.replace("symmetric", "general") + "3 3 1\n2 1 0.5\n"
    assert as_dict(analyse("bfs", save(text), rt, source=2)) == {1: 1, 2: 0, 3: 2**63 - 1}


def test_quoted_numbers_keep_their_grouped_digits(rt):
    path = save('source,target,weight\n1,"2,004","1,200.5"\n')
    assert as_dict(analyse("sssp", path, rt, source=1)) == {1: 0, 2004: 1200.5}


@pytest.mark.parametrize(("a", "b"), [(1, 2), ("JFK", "LAX")])
def test_a_year_is_not_taken_as_the_weight_beside_a_distance(rt, a, b):
    row = f"\n{a},{b},2013,2475\n"
    path = save("origin,dest,year,Distance (km)" + row)
    with pytest.raises(DatasetError, match=r"line 1: .*'year' or 'Distance \(km\)'; name"):
        analyse("sssp", path, rt, source=a)
    assert as_dict(analyse("bfs", path, rt, source=a))[b] == 1
    for names, weight in ("year,weight", 2475), ("cost,length", 2013), ("rating,time", 2013):
        path = save(f"origin,dest,{names}{row}")
        assert as_dict(analyse("sssp", path, rt, source=a))[b] == weight


def test_the_checkpoint_of_another_command_is_refused_in_the_terms_of_the_command_line():
    command = [*GRAPH, "bfs", save(CLEAN), "--checkpoint=kept", "--transport=inproc"]
    subprocess.run([*command, "--source=1"], capture_output=True, check=True)
    done = subprocess.run([*command, "--source=2"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "kept holds a checkpoint of a run with other files, options" in done.stderr
    assert "stage" not in done.stderr
