"""Turning a checkpoint of an earlier format into one of the present, in memory.

Format 1 held the stream values that an instance had not taken, where there is now a journal. They
become records that wait ahead of the stream's own. It had no held publishes, and a part under
`written` for every dataset, whether or not that was an output.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from granules.host.recovery.store import Store
from granules.plugin.dataset import Partition
from granules.wire.saved import Saver, load


def from_format_1(old: dict[str, Any], store: Store, names: dict[str, Any]) -> dict[str, Any]:
    values, ended = old["streams"]
    instances = {}
    for (stage, index), record in old["instances"].items():
        engine = {"fresh": False, "cursors": {}} | load(store.get_saved(record["engine"]), names)
        outputs = engine.pop("outputs", ())
        written = engine["written"].items()
        engine["written"] = {name: part for name, part in written if any(part) or name in outputs}
        engine["pending"] = {
            name: load(store.get_saved(stored), names)
            for (of, name, at), stored in values.items()
            if (of, at) == (stage, index)
        }
        places = dict.fromkeys(engine["pending"], (None, False))
        places |= {
            name: (None, True) for of, name, at in ended if of == stage and at in (None, index)
        }
        for name, place in (places | engine.pop("positions", {})).items():
            engine["cursors"][name] = {str(index): place}
        instances[stage, index] = record | {
            "engine": store.put_saved(Saver(names).save(engine)),
            "written": list(engine["written"]),
        }
    new = {key: value for key, value in old.items() if key != "streams"}
    return (
        {"position": None}
        | new
        | {"instances": instances, "replaced": [], "publishes": ([], 0), "published": 0}
        | {"calls": (0, []), "digests": {}, "outputs": [], "program": None}
    )


def from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """It had no keyed state and knew of no upgrade. Format 1 also lacked the first two keys."""
    empty = "datasets", "streams", "layouts", "cuts", "classes", "aliases", "hooks", "requests"
    return {key: {} for key in empty} | {"dropped": []} | old


def is_cut_elsewhere(
    old: Mapping[int, Sequence[Partition]], new: Mapping[int, Sequence[Partition]]
) -> bool:
    """Whether the same files have other partitions. Format 1 knows an input only by those.

    A CSV file is now cut without a scan, which moves a cut that lies deep in a quoted cell.
    """
    was, now = ({p.name: p for share in x.values() for p in share} for x in (old, new))
    kept = [was[name].version for name in was.keys() & now.keys()]
    return (
        sum(p.weight for p in was.values()) == sum(p.weight for p in now.values())
        and all(was[name].version == now[name].version for name in was.keys() & now.keys())
        and all(
            (version := (was.get(name) or now[name]).version) is not None and version in kept
            for name in was.keys() ^ now.keys()
        )
    )
