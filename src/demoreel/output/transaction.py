"""Write a job's output in place, in a folder or a bucket, so that it can be stopped at any point and continued.

The new parts go beside the old ones, under other names. The index is then replaced in one step, and only after that
are the old parts deleted. So at every moment the index leads to a whole output: the old one or the new one.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from demoreel.output.job import Job, Part, Plan, Receipt
from demoreel.output.progress import Report


class Place(Protocol):
    """What differs between a folder and a bucket. The caller holds its lock. Names are paths within the output."""

    def done_and_waiting(self, plan: Plan) -> tuple[dict[str, Receipt], list[Part]]:
        """The receipts of the parts that an earlier call wrote for this plan, and the other parts."""
        ...

    def begin(self, waiting: Sequence[Part], leftovers: Collection[str]) -> str:
        """Mark the output as being written, or refuse for lack of room. Returns words on how much is needed."""
        ...

    def remove(self, names: Collection[str]) -> None: ...

    def write(self, plan: Plan, waiting: Sequence[Part], report: Report) -> dict[str, Receipt]: ...

    def commit(self, plan: Plan, index_name: str, index: bytes) -> None: ...

    def end(self) -> None:
        """Take away the mark that `begin` made, and the receipts."""
        ...


def write_in_place(job: Job, out: Path, place: Place, report: Report) -> None:
    if job.is_done(out):
        place.remove(job.unused_parts(out))  # which a kill after the commit has left
    else:
        plan = job.plan()
        job.require_replaceable(out, plan)
        receipts, waiting = place.done_and_waiting(plan)
        leftovers = job.unused_parts(out) - receipts.keys()
        verb = "Continuing" if receipts else "Replacing" if (out / job.index_name).exists() else "Writing"
        report.say(f"{verb} {out}: {place.begin(waiting, leftovers)}.")
        place.remove(leftovers)
        place.commit(plan, job.index_name, plan.index(receipts | place.write(plan, waiting, report)))
        place.remove(job.own_parts(out) - {part.name for part in plan.parts})
    place.end()
