"""Is the model better than another, overall and for each class, on the images that neither has seen?"""

import numpy as np

from weather.check.evidence import Evidence, Outcome
from weather.check.words import points
from weather.records.check import Check, Figure, Status
from weather.stats import MIN_GROUPS, TAIL, paired_difference


def check_against(evidence: Evidence, other: Evidence) -> Outcome:
    """`other` was scored on a part of the same images."""
    rows = np.searchsorted(evidence.indices, other.indices)
    hits, other_hits = evidence.hits[rows], other.hits
    labels, groups = evidence.labels[rows], evidence.groups[rows]
    lead = paired_difference(hits, other_hits, groups)
    figures, worse = [Figure(name="all images", estimate=lead, reference=0)], []
    present = np.unique(labels)
    for label in present:
        compared = hits[labels == label], other_hits[labels == label], groups[labels == label]
        figures.append(Figure(name=evidence.classes[label], estimate=paired_difference(*compared), reference=0))
        if paired_difference(*compared, tail=TAIL / len(present)).is_below(0):  # or some class would trail by chance
            worse.append(evidence.classes[label])

    status: Status
    if lead.is_below(0):
        status, opening = "fail", "It is worse than"
    elif lead.is_above(0) and lead.groups >= MIN_GROUPS:
        status, opening = "pass", "It is better than"
    else:
        status, opening = "undecided", "It cannot be told from"
    summary = (
        f"{opening} the other model: {hits.mean():.0%} against {other_hits.mean():.0%} on the same {len(rows):,} "
        f"images, a lead of {points(lead)}"
    )
    check = Check(
        name="against",
        status=status,
        summary=f"{summary}, and it is clearly worse on {', '.join(worse)}." if worse else f"{summary}.",
        weak=bool(worse),
        axis="accuracy, less the other model's",
        figures=figures,
        measures={"against": lead},
    )
    return Outcome(check, evidence.examples("Errors that the other model does not make", rows[other_hits & ~hits]))
