"""What the teacher looks at: the class names in words, and samples of the source and the target."""

import numpy as np

from weather.adapt.domains import Domains
from weather.adapt.teacher import Embedded
from weather.adapt.vision_language import VisionLanguageModel
from weather.data.labels import canonical, words

# Images are in the order of their digests, so that the first so many are a fair sample.
SOURCE_PER_CLASS, TARGET_IMAGES = 100, 2000

PROMPTS = (
    "a photo of {}.",
    "a photo taken in {}.",
    "a street in {}.",
    "a road in {}.",
    "a dashcam photo in {}.",
    "{}.",
)
WORDINGS = {  # beside the name itself, which alone may mean something else
    "clear": ("clear weather", "sunny weather"),
    "cloudy": ("cloudy weather",),
    "fog": ("foggy weather",),
    "rain": ("rainy weather",),
    "snow": ("snowy weather",),
    "sand": ("a sandstorm",),
    "day": ("daytime",),
    "night": ("nighttime",),
}


def prompts(name: str) -> list[str]:
    """`HeavyRain` and `heavy_rain` are read as "heavy rain"."""
    plain = _in_words(name)
    return [prompt.format(wording) for wording in (plain, *WORDINGS.get(plain, ())) for prompt in PROMPTS]


def _in_words(name: str) -> str:
    known = canonical(name).lower()
    return known if known in WORDINGS else " ".join(words(name)) or name


def embed_domains(model: VisionLanguageModel, domains: Domains) -> Embedded:
    names = np.stack([model.embed_texts(prompts(name)).mean(dim=0).numpy() for name in domains.classes])
    target = model.embed_images(domains.target, np.arange(len(domains.target))[:TARGET_IMAGES]).numpy()
    source, source_labels = target[:0], np.zeros(0, dtype=int)
    if domains.split:
        train, labels = domains.split["train"], domains.split.data.labels_in(domains.classes)
        sample = np.concatenate([train[labels[train] == label][:SOURCE_PER_CLASS] for label in range(len(names))])
        source, source_labels = model.embed_images(domains.split.data, sample).numpy(), labels[sample]
    return Embedded(
        names=names / np.linalg.norm(names, axis=1, keepdims=True),
        are_conditions=all(_in_words(name) in WORDINGS for name in domains.classes),
        source=source,
        source_labels=source_labels,
        target=target,
    )
