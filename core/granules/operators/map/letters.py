"""Dead letters: the records whose calls have failed for good, each with its error."""

from typing import Any

from granules import Context, GraphError
from granules.operators.records import Errors, Outlet


class DeadLetters:
    def __init__(self, ctx: Context, name: str) -> None:
        self.ctx, self.name, self._errors = ctx, name, Errors()
        self._edge = Outlet(ctx, self._errors, [name]) if name in ctx.output_edges else None
        if name in ctx.input_names:
            raise GraphError(
                f"dead_letter={name!r} names an input: give that dataset mode='append' to keep "
                "what is there, or mode='replace'"
            )
        if self._edge is None and name not in ctx.output_names:
            known = [*ctx.output_edges, *ctx.output_names]
            raise GraphError(
                f"dead_letter={name!r} is no edge from this stage and no dataset of it, which has "
                f"{known}: pass name={name!r} to connect, or bind it in datasets="
            )

    def give(self, record: Any, key: Any, error: BaseException, attempts: int) -> None:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
        letter = {"record": record, "key": key, "error": text, "attempts": attempts}
        if self._edge is None:
            self.ctx.write(self.name, [letter | {"record": _text(record), "key": _text(key)}])
        else:
            self._edge.give(letter, key if attempts else "")  # with no call, its key was at fault
            self._errors.raise_first()


def _text(value: Any) -> str:
    """JSON, so that a column of any dataset can hold every record, and it can be read back."""
    import msgspec

    try:
        return msgspec.json.encode(value, enc_hook=_plain).decode()
    except (TypeError, ValueError, RecursionError):
        return ascii(value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
