"""Giving a stored checkpoint's records to their sinks, and what follows if one refuses.

A rehearsal cannot foresee every refusal, and by the commit the task has gone on. The job then
fails, and tries the same records when it resumes. Under `on_error="continue"`, or once the program
has been mended, they are set aside in the folder instead. That is stored before the next records
are written, since the sinks' counts depend on it.
"""

import logging
import pickle
from collections.abc import Callable
from typing import Any

from granules.host.recovery.pause import Pauser
from granules.host.recovery.store import Store
from granules.model.errors import DatasetError
from granules.wire.protocol.orders import Commit, Refusal

Batches = list[tuple[int, bytes]]


class Committer:
    def __init__(self, pauser: Pauser, store: Store, identity: str) -> None:
        self.pauser, self.run, self.store, self.identity = pauser, pauser.run, store, identity
        self.applied = store.bookmark("applied", identity)

    def commit(self, number: int, mended: bool) -> None:
        stages, owner = self.run.plan.stages, (self.identity, number)
        if not any(stage.datasets for stage in stages):
            return
        refused = self._refused(number)
        order, before = Commit(self.run.id, self.applied.count > number, refused), None
        while found := sorted(Refusal(*one) for part in self.pauser.ask(order) for one in part):
            for one in found:
                refused[one.output] = one.batch, refused.get(one.output, (0, {}))[1]
            # What one output lacked, such as the parent of a foreign key, another may have brought.
            places = [(one.output, one.batch, one.stored) for one in found]
            stuck, before = places == before, places
            allowed = [r for r in found if mended or stages[r.output[0]].on_error == "continue"]
            if stuck and allowed:
                self._set_aside(number, first := allowed[0])
                refused[first.output][1][first.batch] = first.stored
            self.store.remember("refused", pickle.dumps({owner: refused}))
            if stuck and not allowed:
                raise DatasetError(
                    f"{found[0].why}. Mend the output and resume; or resume with mended code or "
                    "on_error='continue', which sets the records of that write aside"
                )
        self.applied.reach(number + 1, durable=any(stage.replaced for stage in stages))

    def settler(self, number: int) -> Callable[[Any, int, Batches], tuple[int, Batches]]:
        """Gives, for an output as that checkpoint has it, its count by now and what is left."""
        applied, refused = self.applied.count > number, self._refused(number)

        def settle(output: Any, before: int, batches: Batches) -> tuple[int, Batches]:
            reached, left_out = refused.get(output, (0, {}))
            left = []
            for place, (count, data) in enumerate(batches):
                if applied or place < reached or place in left_out:
                    before += left_out.get(place, count)
                else:
                    left.append((count, data))
            return before, left

        return settle

    def _refused(self, number: int) -> dict[Any, tuple[int, dict[int, int]]]:
        stored = self.store.recall("refused")
        return dict(pickle.loads(stored).get((self.identity, number), {})) if stored else {}

    def _set_aside(self, number: int, refusal: Refusal) -> None:
        stage, index, name = refusal.output
        dataset = list(self.run.plan.stages[stage].datasets).index(name)
        file = f"refused-{number}-{stage}-{index}-{dataset}-{refusal.batch}"
        self.store.remember(file, refusal.records)
        message = "%s. The records of that write are set aside, as a pickle, in %s"
        logging.getLogger("granules").error(message, refusal.why, self.store.folder / file)
