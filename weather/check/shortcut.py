"""Does a small, fixed part of the picture decide a class?

Every part is pasted from a few images of each class into images of the others. The most persuasive is then tried on
other scenes, beside the same donors' other parts.
"""

import numpy as np

from weather.check.evidence import Evidence, Outcome, Picture, Trial
from weather.check.giveaway import find_giveaway, turned_by_saving
from weather.check.transplant import PARTS, Part, pasted, transplant
from weather.check.words import share_of
from weather.records.check import Check, Figure, Shortcut, Status
from weather.stats import share

SCENES_A_CLASS = 60  # a third are searched, and the rest prove
SEARCHED_PAIRS, FEWEST_PAIRS = 48, 4  # for all classes together, and for each
PROVEN_CLASSES = 4
DONORS, HOSTS = 30, 6  # in a proof, each donor goes into this many hosts
DECISIVE = 2 / 3  # of its hosts, that a donor's part must turn
PROOF = 0.25  # the share of the donors that must surely be decisive
FEWEST_SCENES = 10


def check_shortcut(evidence: Evidence) -> Outcome:
    """This is an experiment on the model and no score of it, so training images serve too."""
    trial, classes = evidence.trial, evidence.classes
    usable = np.flatnonzero((trial.labels >= 0) & (trial.data.left_out == ""))
    scenes = _scenes(trial, usable)
    labels = trial.labels[scenes]
    predicted = trial.logits("scenes", scenes, trial.input, scenes).argmax(axis=1)
    for_search = np.unique(trial.data.groups[scenes], return_inverse=True)[1] % 3 == 0

    def donors_and_hosts(label: int, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        donors = np.flatnonzero(among & (labels == label))
        recognised_first = donors[np.argsort(predicted[donors] != label, kind="stable")]
        return scenes[recognised_first], scenes[among & (labels != label) & (predicted == labels)]

    suggested = {}
    for label in range(len(classes)):
        sets = (*donors_and_hosts(label, for_search), *donors_and_hosts(label, ~for_search))
        if all(len(images) for images in sets):
            suggested[label] = _search(
                trial, label, *sets[:2], max(FEWEST_PAIRS, SEARCHED_PAIRS // max(len(classes), 6))
            )
    likeliest = sorted(suggested, key=lambda label: -suggested[label][1])[:PROVEN_CLASSES]
    proofs = [_prove(trial, label, suggested[label][0], *donors_and_hosts(label, ~for_search)) for label in likeliest]
    proofs.sort(key=lambda proof: (not proof[0].proven, -(proof[0].turned.mean or 0)))
    shortcuts = [shortcut for shortcut, _ in proofs]

    check = Check(name="shortcut", status="undecided", summary="", shortcuts=shortcuts)
    untried = [
        name for label, name in enumerate(classes) if label not in suggested or (labels == label).sum() < FEWEST_SCENES
    ]
    check.status, check.summary = _conclude(shortcuts, untried)
    check.axis = "share of other images that the pasted part turns into the class, against that of parts elsewhere"
    for shortcut in shortcuts:
        name = f"{shortcut.label}: {shortcut.place}"
        check.figures.append(Figure(name=name, estimate=shortcut.turned, reference=shortcut.elsewhere.mean))

    giveaway = find_giveaway(trial, usable)
    if giveaway and giveaway.label in suggested:
        name = classes[giveaway.label]
        turned = turned_by_saving(trial, giveaway.label, *donors_and_hosts(giveaway.label, labels >= 0))
        check.figures.append(Figure(name=f"{name}: its files' size and format", estimate=turned))
        check.summary = (
            f"{check.summary.removesuffix('.')}; the file's {giveaway.cue} gives away {giveaway.recognised.mean:.0%} of "
            f"{name}, and saving other images alike turns {share_of(turned)} of them into {name}."
        )
        if turned.is_above(DECISIVE / 2):
            check.status = "fail"
        elif check.status != "fail":
            check.status, check.weak = "undecided", True
    shown = [pictures for number, (shortcut, pictures) in enumerate(proofs) if shortcut.proven or number == 0]
    return Outcome(check, [picture for pictures in shown for picture in pictures])


def _scenes(trial: Trial, usable: np.ndarray) -> np.ndarray:
    """Some images of each class, from as many groups, in the order of their digests."""
    chosen = []
    for label in np.unique(trial.labels[usable]):
        images = usable[trial.labels[usable] == label]
        firsts = np.sort(np.unique(trial.data.groups[images], return_index=True)[1])
        chosen += images[firsts][:SCENES_A_CLASS].tolist()
    return np.array(sorted(chosen, key=lambda i: trial.data.ids[i][::-1]))  # which mixes the classes


def _search(trial: Trial, label: int, donors: np.ndarray, hosts: np.ndarray, pairs: int) -> tuple[Part, float]:
    """The part that speaks most for the class, and the mean probability that it gives it."""
    jobs = [
        (part, *pair) for pair in zip(np.resize(donors, pairs), np.resize(hosts, pairs), strict=True) for part in PARTS
    ]
    logits = transplant(trial, jobs).reshape(pairs, len(PARTS), -1)
    lead = logits[..., label] - np.delete(logits, label, axis=2).max(axis=2)
    best = lead.mean(axis=0).argmax()
    return PARTS[best], float((1 + np.tanh(lead[:, best] / 2)).mean() / 2)


def _prove(
    trial: Trial, label: int, part: Part, donors: np.ndarray, hosts: np.ndarray
) -> tuple[Shortcut, list[Picture]]:
    """A cue that is spread over the picture, as weather is, turns as many hosts from the middle of it."""
    donors = donors[:DONORS]
    pairs = list(zip(donors.repeat(HOSTS), np.resize(hosts, len(donors) * HOSTS), strict=True))
    others = [other for other in PARTS if other.is_inner and not other.overlaps(part)]
    here = transplant(trial, [(part, *pair) for pair in pairs]).argmax(axis=1) == label
    elsewhere = (
        transplant(trial, [(others[i % len(others)], *pair) for i, pair in enumerate(pairs[::2])]).argmax(axis=1)
        == label
    )

    groups, by_donor = trial.data.groups[donors], here.reshape(-1, HOSTS).mean(axis=1)
    decisive = share(by_donor >= DECISIVE, groups)
    shortcut = Shortcut(
        label=trial.model.classes[label],
        place=part.describe(),
        box=[part.left, part.top, part.right, part.bottom],
        turned=share(here, groups.repeat(HOSTS)),
        decisive=decisive,
        elsewhere=share(elsewhere, groups.repeat(HOSTS)[::2]),
        proven=bool(decisive.is_above(PROOF) and elsewhere.mean() < here.mean() / 2),
    )
    pictures = []
    for donor in np.argsort(-by_donor, kind="stable")[:3]:
        pair = HOSTS * donor + here.reshape(-1, HOSTS)[donor].argmax()
        pictures += _pictures(trial, shortcut, part, *pairs[pair], turned=bool(here[pair]))
    return shortcut, pictures


def _pictures(trial: Trial, shortcut: Shortcut, part: Part, donor: int, host: int, turned: bool) -> list[Picture]:
    heading, own = f"{shortcut.label}: {shortcut.place}", trial.model.classes[trial.labels[host]]
    outcome = f"now predicted {shortcut.label}" if turned else f"not predicted {shortcut.label}"
    return [
        Picture(
            heading,
            f"{trial.data.samples[donor].path}, with the part outlined",
            part.outlined(trial.picture(trial.input(donor))),
        ),
        Picture(
            heading, f"An image of {own} with that part: {outcome}", trial.picture(pasted(trial, part, donor, host))
        ),
    ]


def _conclude(shortcuts: list[Shortcut], untried: list[str]) -> tuple[Status, str]:
    proven = [shortcut for shortcut in shortcuts if shortcut.proven]
    if proven:
        first, also = proven[0], "".join(f", and so does {other.place} for {other.label}" for other in proven[1:])
        return "fail", (
            f"{first.place.capitalize()} decides {first.label}{also}: pasted from {first.label} into other images, it "
            f"turns {share_of(first.turned)} of them, where parts from elsewhere turn {first.elsewhere.mean:.0%}."
        )
    if not shortcuts:
        return "undecided", "There are too few scenes that it gets right to look for a shortcut."
    first = shortcuts[0]
    strongest = f"{first.place} turns {share_of(first.turned)} of other images into {first.label}"
    if (first.decisive.mean or 0) > PROOF and (first.elsewhere.mean or 0) < (first.turned.mean or 0) / 2:
        return "undecided", f"There may be a shortcut, which more images would show: {strongest}."
    if untried:
        return "undecided", f"There are too few scenes to rule out a shortcut for {', '.join(untried)}; {strongest}."
    return "pass", f"No small, fixed part of the picture decides a class: at most, {strongest}."
