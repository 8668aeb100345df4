"""Every setting, as frozen dataclasses whose defaults are the papers' protocols."""

from dataclasses import dataclass

from weather.errors import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# What can be trained here, and the first layer of each that adaptation unfreezes.
BACKBONES = {
    "resnet18": "layer4",
    "resnet50": "layer4",
    "densenet121": "features.denseblock4",
    "efficientnet_b0": "features.6",
    "vgg16_bn": "features.34",
}

TEACHER = "google/siglip-base-patch16-224"

GROUPINGS = ("strict", "paper")
HASH_RADIUS = 4
SPLIT_SEED = 20261004
PANEL_SEED = 20261005
BASELINE_SEED = 42

CELLS = 7
MASKED_CELLS = (5, 10, 15, 25)
HEADLINE_CELLS = 10  # the area at which the first paper compares fills
RANDOM_TRIALS = 10
RANDOMIZATION_CASES = 21

METHODS = ("grad-cam", "ig-black", "ig-mean")
REFERENCES = ("black", "mean")  # IG's, which are also the paper's two fills
FILLS = (*REFERENCES, "blur", "inpaint")


@dataclass(frozen=True)
class Preprocessing:
    """A resize to a square, "square" by stretching or "pad" between black bars, then (rgb - mean) / std."""

    size: int = 224
    resize: str = "square"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


@dataclass(frozen=True)
class Recipe:
    """Supervised training. The defaults are the first paper's (section 3.3)."""

    epochs: int = 10
    batch: int = 64
    optimizer: str = "adamw"
    learning_rate: float = 3e-4
    weight_decay: float = 1e-4
    cosine: bool = True
    balance_classes: bool = False
    jitter: float = 0.0
    head: str = "linear"


SOURCE_RECIPE = Recipe(
    epochs=30, optimizer="sgd", learning_rate=1e-3, cosine=False, balance_classes=True, jitter=0.1, head="mlp"
)  # the second paper's


@dataclass(frozen=True)
class ClassifyConfig:
    """What `run_internal.py` and `run_holdout.py` fit, and where the model of `run_xai.py` comes from."""

    models: tuple[str, ...] = ("resnet18", "resnet50")
    seeds: tuple[int, ...] = (42, 43, 44)
    epochs: int = Recipe.epochs
    batch: int = Recipe.batch
    size: int = 224
    resize: str = "square"  # "pad" adds a matched fit that keeps the aspect ratio
    weights: tuple[str, ...] = ()
    holdout: str = "2_cars"
    demo_frames: int = 1400

    @property
    def recipe(self) -> Recipe:
        return Recipe(epochs=self.epochs, batch=self.batch)


@dataclass(frozen=True)
class AuditConfig:
    """The explanation audit (sections 3.4 and 3.5 of the first paper), and the controls that are run on request."""

    per_class: int = 10
    max_errors: int = 20
    nodes: tuple[int, ...] = (256, 512, 1024)
    cascade: bool = False
    node_change: bool = False
    roar: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if min(self.per_class, self.max_errors) < 1:
            raise InputError("per_class and max_errors must be at least 1.")
        if not self.nodes or self.nodes[0] < 1 or list(self.nodes) != sorted(set(self.nodes)):
            raise InputError(f"Node counts must be positive and rise, not {' '.join(map(str, self.nodes))}.")
        if self.node_change and len(self.nodes) < 2:
            raise InputError("The change between node counts needs two of them or more.")


@dataclass(frozen=True)
class CheckConfig:
    """`weather check`"""

    require: dict[str, float]
    wanted_accuracy: float = 0.95  # for which a threshold of confidence is sought

    def __post_init__(self) -> None:
        if not 0 < self.wanted_accuracy <= 1:
            raise InputError(f"The wanted accuracy must be a share such as 0.95, not {self.wanted_accuracy}.")


@dataclass(frozen=True)
class Switches:
    """What an adversarial method adds to plain ADDA."""

    conditioning: bool = False
    entropy: bool = False
    consistency: bool = False


ADVERSARIAL = {
    "adda": Switches(),
    "adda+conditioning": Switches(conditioning=True),
    "adda+entropy": Switches(entropy=True),
    "adda+consistency": Switches(consistency=True),
    "wa-adda": Switches(conditioning=True, entropy=True, consistency=True),
}
AUTO_CANDIDATES = ("adabn", "self-training")  # beside the unadapted model
ADAPTATION_METHODS = ("source-only", *ADVERSARIAL, "adabn", "self-training", "auto")


@dataclass(frozen=True)
class AdaptConfig:
    """The second paper, except where noted, and that no target label is used unless `select` is "oracle"."""

    backbones: tuple[str, ...] = ("resnet50", "efficientnet_b0", "vgg16_bn", "densenet121")
    methods: tuple[str, ...] = ("source-only", "adda", "wa-adda", "auto")
    seeds: tuple[int, ...] = (42, 43, 44)
    classes: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    size: int = 224
    epochs: int = SOURCE_RECIPE.epochs
    adapt_epochs: int = 30
    batch: int = 64
    select: str = "label-free"
    teacher: str = TEACHER
    adapt_rate: float = 5e-5
    # With Adam's usual momentum of 0.9 and one step each, the encoder outruns the discriminator.
    adapt_momentum: float = 0.0
    discriminator_steps: int = 5  # to each of the encoder's
    adversarial_weight: float = 0.2
    entropy_weight: float = 0.01
    consistency_weight: float = 0.1
    confidence: float = 0.0  # the authors' 0.8 shuts out the images that a weak source model gets wrong
    condition_on: str = "probabilities"
    demo_frames: int = 400  # in each domain

    @property
    def trained_methods(self) -> list[str]:
        """Those that change a model: the ones asked for, and those that `auto` chooses among."""
        wanted = dict.fromkeys([*self.methods, *(AUTO_CANDIDATES if "auto" in self.methods else ())])
        return [method for method in wanted if method not in ("source-only", "auto")]

    def is_taught(self, method: str) -> bool:
        """Whether a method learns from the teacher or is judged by it. Under the paper's protocol, ADDA is neither."""
        return method == "self-training" or self.select != "oracle"

    @property
    def needs_teacher(self) -> bool:
        return any(map(self.is_taught, self.trained_methods))


OWN_MODEL = AdaptConfig(seeds=(42,), adapt_epochs=8)  # for `run_adda.py --checkpoint`

# The demo is the same code under a preset that fits a few minutes on two cores.
DEMO_CLASSIFY = ClassifyConfig(models=("resnet18",), seeds=(42, 43), epochs=3, batch=32, size=96)
DEMO_AUDIT = AuditConfig(per_class=1, max_errors=4, nodes=(32, 64, 128, 256))
DEMO_ADAPT = AdaptConfig(backbones=("resnet18",), seeds=(42, 43), size=96, epochs=4, adapt_epochs=3, batch=32)
