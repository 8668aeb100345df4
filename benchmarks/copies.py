"""The strict grouping beside the paper's hash and plain embeddings: `python -m benchmarks.copies DATA [PART ...]`.

DATA holds the folders bdd_time, photos5, roboflow, camvid and highway. Times are CPU times on one thread.
"""

import argparse
import hashlib
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from benchmarks.edits import EDITS, edited, shapes
from weather.data.cache import Pixels
from weather.data.collection import Collection, prepare
from weather.data.copies.links import Images, as_links
from weather.data.copies.names import source_photo
from weather.data.copies.sketch import BATCH, sketch
from weather.data.groups import Grouping, connected, paper_grouping, strict_grouping
from weather.data.images import read_image, resized
from weather.data.layouts import read_listing
from weather.data.listing import SPLITS, Listing, Sample
from weather.data.splits import standalone_split
from weather.errors import InputError

COSINE = 0.8  # a usual threshold for near duplicates
SCALE = 34_420  # the images of the first paper


@cache
def resnet():
    import torch

    from weather.models.weights import pretrained

    torch.set_num_threads(1)
    model = pretrained(["resnet18"], [])[0].new_model(1000, "linear", seed=0)
    model.fc = torch.nn.Identity()
    return model.eval()


def embed(files: Sequence[Path]) -> np.ndarray:
    """Plain ResNet-18 features at 224 px, of unit length."""
    import torch
    from torchvision.transforms.functional import normalize

    features = []
    for start in range(0, len(files), 16):
        pixels = np.stack([resized(read_image(file), 224) for file in files[start : start + 16]])
        inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
        with torch.inference_mode():
            features.append(resnet()(normalize(inputs, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])))
    return torch.nn.functional.normalize(torch.cat(features)).numpy()


def groupings(data: Collection) -> dict[str, Grouping]:
    features = embed([sample.file for sample in data.samples])
    links = as_links(np.argwhere(np.triu(features @ features.T >= COSINE, 1)).tolist())
    groups = connected(len(data), links)
    return {
        "strict": data.grouping,
        "hash": paper_grouping(data.described),
        "embeddings": Grouping(groups, groups, groups, links, as_links([])),
    }


def nameless(files: Sequence[Path], out: Path) -> tuple[Collection, np.ndarray]:
    """The files under names that say nothing, and each one's index in the collection."""
    names = [hashlib.sha256(str(k).encode()).hexdigest() + ".jpg" for k in range(len(files))]
    (out / "links").mkdir(parents=True)
    for name, file in zip(names, files, strict=True):
        (out / "links" / name).symlink_to(file.resolve())
    data = prepare(Listing(out, "links", [Sample(name, out / "links") for name in names]), out, 1, grouping="strict")
    index = {sample.path: i for i, sample in enumerate(data.samples)}
    return data, np.array([index[name] for name in names])


def pairs_within(groups: np.ndarray) -> int:
    sizes = np.unique(groups, return_counts=True, axis=0)[1]
    return int((sizes * (sizes - 1) // 2).sum())


def planted(root: Path, out: Path) -> Iterator[list[str]]:
    """Every photo, and one edited copy of each. A pair counts as linked if it shares a group, or for the embeddings,
    which chain nearly everything, if it is above the threshold."""
    for name in ("bdd_time", "photos5"):
        rng, photos = np.random.default_rng(1), sorted((root / name).rglob("*.jpg"))
        edits = np.array(list(EDITS))[np.arange(len(photos)) % len(EDITS)]
        copies = [out / f"{name}-{k}.png" for k in range(len(photos))]
        for photo, edit, copy in zip(photos, edits, copies, strict=True):
            edited(read_image(photo), EDITS[edit], rng).save(copy, compress_level=0)
        data, index = nameless(photos + copies, out / name)
        photo_of = np.argsort(index) % len(photos)
        hits, wrong = {}, {}
        for method, grouping in groupings(data).items():
            if method == "embeddings":
                first, second = photo_of[grouping.links["first"]], photo_of[grouping.links["second"]]
                hits[method] = np.isin(np.arange(len(photos)), first[first == second])
                wrong[method] = np.count_nonzero(first != second)
            else:
                hits[method] = np.equal(*grouping.groups[index].reshape(2, -1))
                wrong[method] = pairs_within(grouping.groups) - hits[method].sum()
        for edit in EDITS:
            yield [f"`{name}`, {edit}", *(f"{hit[edits == edit].mean():.1%}" for hit in hits.values())]
        yield [f"`{name}`, all {len(photos):,} copies", *(f"{hit.mean():.1%}" for hit in hits.values())]
        others = len(data) * (len(data) - 1) // 2 - len(photos)
        yield [f"`{name}`, other pairs linked, of {others:,}", *(f"{count:,}" for count in wrong.values())]


def roboflow(root: Path, out: Path) -> Iterator[list[str]]:
    files = sorted((root / "roboflow").rglob("*.jpg"))
    data, index = nameless(files, out / "roboflow")
    photos = np.unique([source_photo(file.name) for file in files], return_inverse=True)[1]
    groups = [grouping.groups[index] for grouping in groupings(data).values()]
    shares = [pairs_within(np.column_stack([photos, some])) / pairs_within(photos) for some in groups]
    yield [f"`roboflow`, of {pairs_within(photos)} pairs of copies, grouped", *(f"{share:.1%}" for share in shares)]
    yield [f"`roboflow`, largest group of {len(files)} images", *(str(np.bincount(some).max()) for some in groups)]


def drives(root: Path, out: Path) -> Iterator[list[str]]:
    for name in ("camvid", "highway"):
        data = prepare(read_listing(root / name), out / name, 1, grouping="strict")
        yield [f"`{name}`", *(_split_of_drive(replace(data, grouping=some)) for some in groupings(data).values())]


def _split_of_drive(data: Collection) -> str:
    try:
        split = standalone_split(data)
    except InputError:
        return "cannot be split"
    file_names = np.array([sample.file.name for sample in data.samples])
    order = np.argsort(file_names)
    names, drive = split.names[order], np.array([name[:6] for name in file_names[order]])
    beside_train = np.zeros(len(names), dtype=bool)
    beside_train[1:] |= (names[:-1] == "train") & (drive[1:] == drive[:-1])
    beside_train[:-1] |= (names[1:] == "train") & (drive[1:] == drive[:-1])
    shares = "/".join(f"{100 * np.mean(names == name):.1f}" for name in SPLITS)
    return f"{beside_train[names == 'test'].mean():.1%} of test beside train; {shares}"


def cost(root: Path, out: Path) -> Iterator[list[str]]:
    """Decoding included."""
    for name in ("bdd_time", "highway"):
        listing = read_listing(root / name)
        files = [sample.file for sample in listing.samples]
        embed(files[:16])
        start = time.process_time()
        prepare(listing, out / f"cost-{name}", 1, grouping="strict")
        middle = time.process_time()
        embed(files)
        ours, theirs = (f"{1000 * span / len(files):.1f}" for span in (middle - start, time.process_time() - middle))
        yield [f"`{name}`, ms an image", ours, "", theirs]


def scale(root: Path, out: Path) -> Iterator[list[str]]:
    """The search alone, since sketching takes the same time for every image. Run it by itself, for its memory.

    One image in ten is an edited copy. Beyond the first 34,420, sketches are those of the first with their
    descriptors' cells shuffled, which makes them unrelated and saves drawing them.
    """
    rng, files = np.random.default_rng(0), []
    drawn = -(-SCALE // BATCH)
    for chunk in range(10 * drawn):
        if chunk < drawn:
            scenes = [shapes(chunk * BATCH + k) for k in range(BATCH - 25)]
            scenes += [edited(scene, EDITS["crop"], rng) for scene in scenes[:25]]
            sketches = np.stack([sketch(scene) for scene in scenes])
        else:
            sketches, shuffle = np.load(files[chunk % drawn]), np.random.default_rng(chunk // drawn)
            cells = (8 * shuffle.permutation(16)[:, None] + np.arange(8)).ravel()
            sketches["descriptors"] = sketches["descriptors"][:, :, cells]
        files.append(out / f"{chunk}.npy")
        np.save(files[-1], sketches)

    for count in (SCALE, 10 * SCALE):
        order = rng.permutation(count)  # as in a collection, whose order is not that of its cache
        names = [f"{k}.jpg" for k in order]
        hashes = rng.integers(0, 2**64, (2, count), dtype=np.uint64)
        sketches = Pixels(files, np.column_stack(np.divmod(order, BATCH)))
        images = Images(names, [""] * count, [""] * count, [name.encode() for name in names], *hashes, sketches)
        start = time.process_time()
        groups = strict_grouping(images).groups[np.argsort(order)]
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        copies = np.flatnonzero(np.arange(count) % BATCH >= BATCH - 25)
        hits = np.mean(groups[copies] == groups[copies - (BATCH - 25)])
        yield [f"Searching {count:,} images", f"{seconds:.0f} s, {peak:.2f} GB, {hits:.1%} of crops found", "", ""]


PARTS = {part.__name__: part for part in (planted, roboflow, drives, cost, scale)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (all but scale)")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    print(f"| Work | Strict | The paper's hash | ResNet-18, cosine {COSINE} |\n" + "|---" * 4 + "|")
    with TemporaryDirectory() as out:
        for part in options.parts or list(PARTS)[:-1]:
            for row in PARTS[part](options.data, Path(out)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
