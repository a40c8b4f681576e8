"""A graph as a Mermaid flowchart."""

import re

from granules.model.graph import Graph
from granules.model.task import DatasetSpec

# A label is Mermaid, Markdown and HTML at once, so only what is inert in all three stays as it is.
_ACTIVE = re.compile(r"[^\w -]|^[ -]|(?<![^\W_])_|_(?![^\W_])")


def flowchart(graph: Graph) -> str:
    ids = {stage: f"s{number}" for number, stage in enumerate(graph.stages)}
    lines = []
    for stage, id in ids.items():
        label = _text(stage.name) + (f" x{stage.instances}" if stage.instances > 1 else "")
        lines.append(f'{id}[["{label} (gang)"]]' if stage.gang else f'{id}["{label}"]')
        for number, (name, spec) in enumerate(stage.datasets.items()):
            kind = f" ({_text(spec.kind)})" if isinstance(spec, DatasetSpec) else ""
            # It has no arrow, as only running the task shows whether it is read or written.
            lines.append(f'{id}d{number}[("{_text(name)}{kind}")] --- {id}')
    for edge in graph.edges:
        label = edge.route if isinstance(edge.route, str) else "function"
        if not edge.name.startswith(f"{edge.source.name}->{edge.target.name}"):
            label = f"{_text(edge.name)} ({label})"
        arrow = "-.->" if edge.feedback else "-->"
        lines.append(f'{ids[edge.source]} {arrow}|"{label}"| {ids[edge.target]}')
    return "\n    ".join(["flowchart LR", *lines])


def _text(name: str) -> str:
    return _ACTIVE.sub(lambda match: f"#{ord(match[0])};", name or " ")
