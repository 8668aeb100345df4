"""How good is the model on images that it has not seen, and is that better than chance?"""

import numpy as np

from weather.check.evidence import Evidence, Outcome
from weather.check.words import share_of
from weather.records.check import Check, Figure, Status
from weather.records.common import PoolScores
from weather.stats import balanced_share

USEFUL = 1 / 3  # of the way from chance to perfect: an interval that reaches this far cannot show a model useless


def check_accuracy(evidence: Evidence, scores: PoolScores) -> Outcome:
    """Chance is judged with every class weighing the same, or naming the commonest one would beat it."""
    balanced = balanced_share(evidence.hits, evidence.groups, evidence.labels)
    present = len(np.unique(evidence.labels))
    chance = 1 / (present if present > 1 else len(evidence.classes))
    measured = f"It is right on {share_of(scores.accuracy_interval)} of {scores.images:,} unseen images"
    status: Status
    if scores.better_order:
        names, accuracy = " ".join(scores.better_order.class_names), scores.better_order.accuracy
        status, ending = "fail", f", and its class order seems wrong: with the order {names} it scores {accuracy:.0%}"
    elif balanced.is_below(chance):
        status, ending = "fail", f", which is worse than chance ({chance:.0%})"
    elif present == 1:
        status, ending = "undecided", ", all of one class, which cannot tell it from a model that always says so"
    elif not evidence.is_enough:
        status, ending = "undecided", f", but {balanced.groups} different scenes are too few to judge by"
    elif balanced.is_above(chance):
        status, ending = "pass", f", clearly better than chance ({chance:.0%})"
    elif balanced.is_below(chance + USEFUL * (1 - chance)):
        status, ending = "fail", f", which is no better than chance: {balanced.mean:.0%} a class, against {chance:.0%}"
    else:
        status, ending = "undecided", f", too few to tell it from chance ({chance:.0%})"
    check = Check(
        name="accuracy",
        status=status,
        summary=f"{measured}{ending}.",
        axis="accuracy, against chance",
        figures=[
            Figure(name="all images", estimate=scores.accuracy_interval),
            Figure(name="mean over classes", estimate=balanced, reference=chance),
        ],
        measures={"accuracy": scores.accuracy_interval},
    )
    return Outcome(check)
