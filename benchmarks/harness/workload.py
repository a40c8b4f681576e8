"""How a benchmark is described: a workload has rows, and each contender gives a figure for each."""

import re
import sys
from dataclasses import dataclass, field, replace

MPI_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
WIDE, EXTRA = "wide", "extra"


@dataclass(frozen=True)
class Contender:
    """A function that does the work. `most` caps Granules' figure over this one's, in every row.

    `module` is a full name, or the X of `contenders/on_X.py`. A `reference` is shown, but is never
    the best peer.
    """

    label: str
    module: str
    function: str
    options: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    most: float | None = None
    python: str = sys.executable
    under_mpi: bool = False
    reference: bool = False


def mpi(function, most=None, label="mpi4py", single=None, environment=None, module="mpi"):
    """MPI at mpi4py's default thread level, and single-threaded, whose target is `single`."""
    environment = environment or {}
    default = Contender(label, module, function, {}, environment, most, under_mpi=True)
    lockless = environment | {"MPI4PY_RC_THREAD_LEVEL": "single"}
    label = f"{label}, single-threaded"
    return [default, replace(default, label=label, environment=lockless, most=single)]


@dataclass(frozen=True)
class Row:
    """One call of each contender's function. An option that is callable makes an input.

    `targets` caps the ratio to a peer, by its label. `peers` names those that take part, if not all
    do. The rows of the group `WIDE` make up the overall mean. Of the rows that share a `rehearsal`,
    the first is run once beforehand, so that no imports are timed.
    """

    name: str
    options: dict = field(default_factory=dict)
    targets: dict = field(default_factory=dict)
    peers: tuple | None = None
    group: str | None = WIDE
    tolerance: float = 1e-9
    rehearsal: str | None = None

    def is_for(self, peer):
        return self.peers is None or peer.label in self.peers

    def target(self, peer):
        return self.targets.get(peer.label, peer.most)


@dataclass(frozen=True)
class Workload:
    """Granules is the first contender. Without `rows`, the workload is one row, named by its title.

    `most` caps Granules' figure itself, and `mean_most` the geometric mean of the rows' ratios.
    It runs at most `repeats` times, and at least `least_repeats`. `left_out` holds the peers that
    the user did not choose.
    """

    name: str
    title: str
    options: dict
    contenders: list
    unit: str = "s"
    most: float | None = None
    repeats: int | None = None
    least_repeats: int = 1
    rows: list | None = None
    mean_most: float | None = None
    left_out: tuple = ()

    def __post_init__(self):
        if self.rows is None:
            object.__setattr__(self, "rows", [Row(self.title, group=None, tolerance=1e-6)])
        known = {peer.label for peer in (*self.contenders, *self.left_out)}
        for row in self.rows:
            if unknown := {*row.targets, *(row.peers or ())} - known:
                raise ValueError(f"{self.name}, {row.name}: there is no peer {sorted(unknown)}")

    def with_rows(self, pattern="", groups=()):
        rows = [row for row in self.rows if not groups or row.group in groups]
        return replace(self, rows=[row for row in rows if re.search(pattern, row.name)])

    def with_peers(self, wanted):
        ours, *peers = self.contenders
        left_out = (*self.left_out, *(peer for peer in peers if not wanted(peer)))
        return replace(self, contenders=[ours, *filter(wanted, peers)], left_out=left_out)

    def with_targets_only(self):
        """MPI stays at both thread levels if either has a target."""

        def work(peer):
            return peer.module, peer.function, peer.options

        peers = self.contenders[1:]
        aims = [work(peer) for peer in peers if any(row.target(peer) for row in self.rows)]
        return self.with_peers(lambda peer: work(peer) in aims)
