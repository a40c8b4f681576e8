"""Refusing a dataset that an operator would never write."""

from granules import Context, GraphError, Task


def check_outputs(task: Task, operator: type[Task], ctx: Context, used: str | None = None) -> None:
    """`used` is the one that it does write. A subclass of the `operator` may write any."""
    kind = type(task)
    if kind.run is not operator.run or kind.teardown is not operator.teardown:
        return
    for name in ctx.output_names:
        if name != used and name not in ctx.malformed_names:
            raise GraphError(
                f"{kind.__name__} does not write its results to the dataset {name!r}: bind that to "
                "a later stage, which calls ctx.write. If it is an input, check that it exists"
            )
