import pytest

from granules import GranulesError, Graph, GraphError, Runtime, Schedule, Task, dataset


@pytest.fixture
def transport():
    return "inproc"


def idle(ctx):
    pass


def lazy(ctx):
    yield


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (Task, {}, "not the class"),
        (5, {}, "a Task or a function"),
        (lazy, {}, "generator"),
        (idle, {"instances": 0}, "at least 1"),
        (idle, {"instances": 1.5}, "whole number"),
        (idle, {"schedule": 5}, "must be a Schedule"),
        (idle, {"on_error": "contineu"}, "did you mean 'continue'"),
        (idle, {"datasets": {"a": "a.txt"}}, "must come from dataset"),
        (idle, {"datasets": ["a"]}, "not bound"),
        (idle, {"datasets": {"a": dataset("txet", "a")}}, "unknown dataset"),
        (idle, {"placement": 2}, "the nodes are 0 to 1"),
    ],
)
def test_a_stage_that_cannot_work_is_refused(rt, task, options, message):
    with pytest.raises(GranulesError, match=message):
        rt.submit(task, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"route": "brodcast"}, "did you mean 'broadcast'"),
        ({"route": "same"}, "one size"),
        ({"capacity": 0}, "at least 1"),
    ],
)
def test_an_edge_that_cannot_work_is_refused(options, message):
    graph = Graph()
    with pytest.raises(GraphError, match=message):
        graph.connect(graph.add(idle, 2), graph.add(idle, 3), **options)


def test_a_stage_of_another_graph_is_refused():
    graph = Graph()
    with pytest.raises(GraphError, match="no stage of this graph"):
        graph.connect(graph.add(idle), Graph().add(idle))


def test_an_empty_graph_is_refused(rt):
    with pytest.raises(GraphError, match="no stage"):
        rt.submit(Graph())


def test_every_cycle_needs_a_feedback_edge(rt):
    graph = Graph()
    a, b = graph.add(idle, name="a"), graph.add(idle, name="b")
    graph.connect(a, b)
    graph.connect(b, a, feedback=True)
    second = graph.connect(b, a)
    with pytest.raises(GraphError, match=r"'a', 'b'.*feedback=True"):
        rt.submit(graph)
    graph.disconnect(second)
    assert rt.submit(graph).result() == []


def test_a_submitted_graph_cannot_change(rt):
    graph = Graph()
    edge = graph.connect(graph.add(idle), graph.add(idle))
    rt.submit(graph).result()
    with pytest.raises(GraphError, match="submitted"):
        graph.disconnect(edge)


@pytest.mark.parametrize(
    "options",
    [{"count": -1}, {"every": 0}, {"delay": -1}, {"on_data": "any"}, {"missed": "drop"}],
    ids=str,
)
def test_a_schedule_is_checked_when_it_is_built(options):
    with pytest.raises(ValueError, match="must"):
        Schedule(**options)


@pytest.mark.parametrize("option", ["nodes", "threads"])
def test_a_runtime_needs_a_node_and_a_thread(option):
    with pytest.raises(GranulesError, match=f"{option} must be at least 1"):
        Runtime(**{option: 0})


def test_an_error_that_quotes_a_dataset_shows_no_password():
    from granules import dataset

    source = dataset("mqtt", "t", password="hunter2")
    with pytest.raises(GraphError, match="mqtt") as caught:
        Graph().add(print, {"in": source})
    assert "hunter2" not in str(caught.value)
