"""Which images a model may be scored on: those that it has not seen, nor any copy of."""

import base64
from collections import Counter
from dataclasses import dataclass

import numpy as np

from weather.data.collection import Collection
from weather.data.facts import PATCHES, Facts
from weather.data.splits import given_split
from weather.errors import InputError
from weather.records.checkpoint import CheckpointInfo

# Why an image is not scored.
SEEN = "seen in training"
LEAKED = "copies of training images"
NOT_TEST = "not in the test split"
NOT_LISTED = "not in that split"

FINGERPRINT = np.dtype([("phash", "<u8"), ("patches", "u1", (PATCHES, PATCHES, 3))])
# How far saving an image again, or resizing it, may move its fingerprint.
COLOUR_LEVELS, HASH_BITS = 6, 10
NEAREST = 8  # of the fingerprints that match in colour, how many are compared by hash


@dataclass(frozen=True)
class Pool:
    """The images that are scored."""

    description: str
    reasons: np.ndarray  # for each image of the collection, why it is not scored, or ""

    @property
    def indices(self) -> np.ndarray:
        return np.flatnonzero(self.reasons == "")

    def excluded(self) -> dict[str, int]:
        return dict(sorted(Counter(self.reasons[self.reasons != ""].tolist()).items()))

    def without(self, images: np.ndarray, reason: str) -> "Pool":
        """Stops if nothing is left."""
        pool = Pool(self.description, np.where(images & (self.reasons == ""), reason, self.reasons))
        if not len(pool.indices):
            raise InputError(
                f"No image is left to score. Left out: {pool.describe_excluded()}. Give labelled images of the "
                "model's classes that it has not seen."
            )
        return pool

    def describe_excluded(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self.excluded().items()) or "none"

    def describe(self) -> str:
        return f"Scoring {len(self.indices):,} images: {self.description}. Left out: {self.describe_excluded()}."


def unseen_images(data: Collection, checkpoint: CheckpointInfo | None = None) -> Pool:
    """The data's test split, or all of it, less what the checkpoint or the data's own training split rules out."""
    is_listed = np.isin(data.ids, checkpoint.test_images if checkpoint else [])
    if checkpoint and is_listed.any() and (checkpoint.seen_images is None or checkpoint.data_digest == data.digest):
        return Pool("the model's own test split", data.left_out).without(~is_listed, NOT_LISTED)

    given = given_split(data)
    has_test = (given == "test").any()
    pool = Pool("the data's own test split" if has_test else "all of the data", data.left_out)
    trained_on = np.zeros(len(data), dtype=bool)
    if checkpoint and checkpoint.seen_images is not None:
        trained_on = was_seen(data.facts, checkpoint.seen_images) & ~is_listed
        pool = pool.without(trained_on, SEEN)
    if has_test:
        pool = pool.without(given != "test", NOT_TEST)
        # An image that is left out of our splits may well have been in the user's.
        trained_on |= np.array([sample.split in ("train", "val") for sample in data.samples]) & (given != "test")
    return pool.without(data.grouping.linked_to(trained_on) & ~is_listed, LEAKED)


def remember(facts: Facts) -> str:
    """The fingerprints of these images, as a checkpoint stores them: 35 bytes each, in base64."""
    fingerprints = np.empty(len(facts.phash), FINGERPRINT)
    fingerprints["phash"], fingerprints["patches"] = facts.phash, facts.patches
    return base64.b64encode(fingerprints.tobytes()).decode()


def remembered_images(checkpoint: CheckpointInfo) -> int:
    return len(base64.b64decode(checkpoint.seen_images or "")) // FINGERPRINT.itemsize


def was_seen(facts: Facts, remembered: str) -> np.ndarray:
    """Which images, as they are or mirrored, match a remembered one in both colours and hash."""
    from scipy.spatial import KDTree

    seen = np.frombuffer(base64.b64decode(remembered), FINGERPRINT)
    tree = KDTree(seen["patches"].reshape(len(seen), -1))
    matches = np.zeros(len(facts.phash), dtype=bool)
    for hashes, patches in ((facts.phash, facts.patches), (facts.mirrored_phash, facts.patches[:, :, ::-1])):
        colours = patches.reshape(len(patches), -1)
        levels, nearest = tree.query(colours, NEAREST, p=np.inf, distance_upper_bound=COLOUR_LEVELS + 0.5)
        bits = np.bitwise_count(seen["phash"].take(nearest, mode="clip") ^ hashes[:, None])
        matches |= ((levels <= COLOUR_LEVELS) & (bits <= HASH_BITS)).any(axis=1)
    return matches
