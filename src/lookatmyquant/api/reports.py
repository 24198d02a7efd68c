"""`report`, which needs neither the model nor torch."""

from collections.abc import Iterable

from pydantic import BaseModel

from ..errors import InputError
from ..files import replacing
from ..planning import Plan, load_plan
from ..reporting.comparison import compare
from ..reporting.page import render
from ..reporting.wording import in_bytes
from .arguments import PathLike, as_output, as_path


class Report(BaseModel):
    path: str
    bytes: int  # this and predicted_kl are of the planned file, with any edits
    predicted_kl: float | None  # none without calibration
    stock: str | None  # the recipe that its bytes are set against, if llama.cpp's files of the model are known

    def summary(self) -> Iterable[str]:
        against = f"stock {self.stock}" if self.stock else "the uniform plan"
        yield f"Wrote {self.path}: the plan for {in_bytes(self.bytes)}, against {against}. Open it in a browser."


def report(plan: Plan | PathLike, output: PathLike) -> Report:
    """Write one self-contained page that shows why a plan is as it is."""
    path = as_output(output, (".html", ".htm"), [] if isinstance(plan, Plan) else [as_path(plan)])
    plan = plan if isinstance(plan, Plan) else load_plan(as_path(plan))
    if (profile := plan.profile()) is None:
        raise InputError(
            "This plan does not carry its profile, as those of format 1 do not, and a report is drawn from that. "
            f"Make a new plan with `lamq plan PROFILE {plan.budget} -o PLAN`; the old profile will do."
        )
    comparison = compare(plan, profile)
    page = render(comparison)
    with replacing(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace", newline="\n")  # a folder's name may not be Unicode
    return Report(
        path=str(path),
        bytes=comparison.ours.bytes,
        predicted_kl=comparison.predicted_kl,
        stock=comparison.stock.name if comparison.stock else None,
    )
