"""How many test images leak from training, and how much did they flatter the score?"""

import numpy as np

from weather.check.evidence import Evidence, Outcome, skipped
from weather.check.words import points, share_of
from weather.records.check import Check, Figure, Status
from weather.records.common import Estimate
from weather.stats import share, unpaired_difference


def check_leaks(clean: Evidence, leaked: Evidence | None, knows_training: bool) -> Outcome:
    if not knows_training:
        return skipped("leaks", "Its training images are not known: give them with --train, or give a split.")
    total = len(clean.hits) + (len(leaked.hits) if leaked else 0)
    leaking = 1 - len(clean.hits) / total
    # This is a count of the test set, not a sample of anything.
    measures = {"leaks": Estimate(mean=leaking, sd=None, n=total, groups=0, low=leaking, high=leaking)}
    on_clean = Figure(name="unseen images", estimate=share(clean.hits, clean.groups))
    if leaked is None:
        summary = f"None of the {total:,} test images is a copy of a training image."
        check = Check(name="leaks", status="pass", summary=summary, measures=measures, leaked=0)
        check.axis, check.figures = "accuracy", [on_clean]
        return Outcome(check)

    on_leaked = Figure(name="leaked images", estimate=share(leaked.hits, leaked.groups))
    gap = unpaired_difference(on_leaked.estimate, on_clean.estimate)
    flattery = Estimate(
        mean=leaking * (gap.mean or 0),
        sd=None,
        n=total,
        groups=gap.groups,
        low=leaking * (gap.low or 0),
        high=leaking * (gap.high or 0),
    )
    status: Status = "fail" if flattery.is_above(0) else "undecided"
    effect = "flatter the accuracy by" if status == "fail" else "change the accuracy by"
    check = Check(
        name="leaks",
        status=status,
        summary=(
            f"{len(leaked.hits):,} of {total:,} test images are training images or copies of them; it is right on "
            f"{share_of(on_leaked.estimate)} of those, which would {effect} {points(flattery)}, so they are left out."
        ),
        weak=True,
        axis="accuracy",
        figures=[on_leaked, on_clean],
        measures=measures | {"flattery": flattery},
        leaked=len(leaked.hits),
    )
    return Outcome(check, leaked.examples("Leaked test images", np.arange(len(leaked.hits))))
