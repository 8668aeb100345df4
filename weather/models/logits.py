"""Any classifier as a module that gives logits [N, classes], whose softmax is the classifier's own probabilities."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from weather.errors import InputError
from weather.models.wrappers import plain_copy

logger = logging.getLogger(__name__)

_SQUASHES = {"softmax", "log_softmax", "logsumexp", "sigmoid", "sigmoid_", "log_sigmoid"}
_SQUASHES |= {"special_softmax", "special_log_softmax", "special_expit"}
_TOLERANCE = 1e-3  # far above float32's rounding, and far below any real difference between two outputs


def as_logits(network: nn.Module, x: Tensor, classes: Sequence[str]) -> nn.Module:
    """An eval-mode copy on the CPU that returns logits [N, len(classes)]. `x` is a few inputs [n, C, H, W].

    The copy has the network's own type and names, less any `DataParallel` or `torch.compile` around it, and is float32
    unless the network is float64. Where the network ends in a softmax or a sigmoid, the logits are that function's
    input. One logit z for two classes becomes (-z / 2, z / 2), so that both classes have evidence to explain.
    """
    check_classes(classes)
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        model = plain_copy(network)
        x = x.to(next(p.dtype for p in model.parameters() if p.is_floating_point()))
        if len(x) == 1:
            x = torch.cat([x, x.flip(-1)])  # two, to tell the batch axis from the others

        with _Watch(len(x), len(classes), originals=list(network.parameters())) as watch:
            output = _run(model, x)
        if watch.used_an_original:
            raise InputError(
                "A copy of the model still computes with the original's weights, so it cannot be moved or randomised. "
                "That happens when `forward` is replaced by a closure: use a subclass or types.MethodType instead."
            )
        place, scores = _find_scores(output, len(x), classes)
        reading = _reading_of(place, scores, watch.inputs, len(classes))
        logits = reading.logits(output, watch.inputs, len(x))

        alone = _run(model, x[:1])
        is_plain = isinstance(output, Tensor) and output.shape == logits.shape and reading.is_direct
        if not is_plain or not isinstance(alone, Tensor) or alone.shape != logits[:1].shape:
            model.forward = _LogitsForward(model.forward, reading)  # type: ignore[method-assign]
            alone = _run(model, x[:1])
        if not isinstance(alone, Tensor) or not _close(alone, logits[:1]):
            raise InputError(
                "The model gives one image different outputs alone and in a batch, even in eval mode. Turn off what "
                "is random in it, such as F.dropout without training=self.training, and any use of batch statistics."
            )
    return model


def check_classes(classes: Sequence[str]) -> None:
    if isinstance(classes, str) or len(classes) < 2:
        raise InputError(
            f"A classifier needs at least two classes, not {classes!r}. "
            "For a model with 1 output, name the class of a low output and then that of a high one."
        )
    repeated = [name for name, count in Counter(classes).items() if count > 1]
    if repeated:
        raise InputError(f"The class names name a class twice: {', '.join(repeated)}. Give one name for each output.")


@dataclass(frozen=True)
class _Reading:
    """How to get from a network's output to its logits."""

    place: str  # of the scores in the output, as `_tensors_in` names it
    classes: int
    squash: int | None = None  # the softmax or sigmoid whose input is the logits, counted back from -1
    take_log: bool = False  # for probabilities that no single softmax made

    @property
    def is_direct(self) -> bool:
        return self.squash is None and not self.take_log

    def logits(self, output: object, squashed: list[Tensor], images: int) -> Tensor:
        scores = dict(_tensors_in(output))[self.place] if self.squash is None else squashed[self.squash]
        scores = scores.reshape(images, -1)
        if self.take_log:
            return _log(_both_classes(scores))
        return _two_logits(scores)


@dataclass
class _LogitsForward:
    """Takes the place of a network's `forward`. Unlike a closure, it follows the network into a deep copy."""

    forward: Callable[[Tensor], object]
    reading: _Reading

    def __call__(self, x: Tensor) -> Tensor:
        if self.reading.squash is None:
            return self.reading.logits(self.forward(x), [], len(x))
        with _Watch(len(x), self.reading.classes) as watch:
            output = self.forward(x)
        return self.reading.logits(output, watch.inputs, len(x))


class _Watch(TorchFunctionMode):
    """Keeps the input of each softmax or sigmoid, module or function, that has the size of the logits."""

    def __init__(self, images: int, classes: int, originals: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.sizes = {images * width for width in _widths(classes)}
        self.originals = {id(parameter) for parameter in originals}
        self.inputs: list[Tensor] = []
        self.used_an_original = False

    def __torch_function__(
        self, function: Callable, _types: object, arguments: tuple = (), keywords: dict | None = None
    ) -> object:
        keywords = keywords or {}
        if any(id(argument) in self.originals for argument in arguments):
            self.used_an_original = True
        if getattr(function, "__name__", "") in _SQUASHES:
            scores = arguments[0] if arguments else keywords["input"]
            if scores.numel() in self.sizes:
                self.inputs.append(scores.clone())  # the function may work in place
        return function(*arguments, **keywords)


def _run(model: nn.Module, x: Tensor) -> object:
    try:
        return model(x.clone())
    except Exception as error:  # the user's own code may raise anything
        raise InputError(
            f"The model fails on a batch of shape {list(x.shape)} ({type(error).__name__}: {error}). It must take one "
            "tensor of images [N, C, H, W]: check the size and the preprocessing."
        ) from error


def _widths(classes: int) -> tuple[int, ...]:
    """How many outputs an image may have."""
    return (2, 1) if classes == 2 else (classes,)


def _tensors_in(output: object, place: str = "output") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a model's output, under a name such as output[0] or output.logits."""
    if isinstance(output, Tensor):
        yield place, output
    elif hasattr(output, "logits"):
        yield from _tensors_in(output.logits, f"{place}.logits")
    elif isinstance(output, Mapping):
        for key in ["logits"] if "logits" in output else output:
            yield from _tensors_in(output[key], f"{place}[{key!r}]")
    elif isinstance(output, tuple | list):
        for index, value in enumerate(output):
            yield from _tensors_in(value, f"{place}[{index}]")
    elif is_dataclass(output):
        for field in fields(output):
            yield from _tensors_in(getattr(output, field.name), f"{place}.{field.name}")


def _find_scores(output: object, images: int, classes: Sequence[str]) -> tuple[str, Tensor]:
    """The place in the output of the tensor that scores the classes, and that tensor as [N, outputs]."""
    tensors = dict(_tensors_in(output))
    rows = {
        place: tensor.reshape(images, -1)
        for place, tensor in tensors.items()
        if tensor.is_floating_point() and tensor.shape[:1] == (images,) and tensor[0].squeeze().ndim <= 1
    }
    if not rows:
        shapes = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors.values())
        raise InputError(
            f"For {images} images the model returns {shapes or f'a {type(output).__name__}'}. "
            "Make it return a tensor of logits [N, classes]."
        )
    for width in _widths(len(classes)):
        fitting = {place: scores for place, scores in rows.items() if scores.shape[1] == width}
        if fitting:
            return _the_evident_one(fitting)
    counts = " and ".join(str(scores.shape[1]) for scores in rows.values())
    raise InputError(
        f"The model has {counts} outputs, but there are {len(classes)} classes: {', '.join(classes)}. "
        "Name its classes in the order of its outputs, with --class-names or class_names."
    )


def _the_evident_one(candidates: dict[str, Tensor]) -> tuple[str, Tensor]:
    """Several are evident only if they say the same, as logits beside their own softmax do."""
    for place, scores in candidates.items():
        if scores.isnan().any() or scores.isposinf().any():
            raise InputError("The model's output is not finite: its weights hold NaN or infinity, or have diverged.")
        if all(other is scores or other.equal(scores) or _is_squashed(other, scores) for other in candidates.values()):
            return place, scores
    raise InputError(
        f"The model returns several tensors that could be its logits: {', '.join(candidates)}. "
        'Make it return the right one alone, or under the key "logits".'
    )


def _reading_of(place: str, scores: Tensor, squashed: list[Tensor], classes: int) -> _Reading:
    candidates = {
        index - len(squashed): logits.reshape(scores.shape)
        for index, logits in enumerate(squashed)
        if logits.numel() == scores.numel()
    }
    for index, logits in candidates.items():  # the earliest, since log(softmax(z)) may be squashed again
        if _is_squashed(scores, logits):
            return _Reading(place, classes, squash=index)
    if any(_close(scores, logits.sigmoid()) for logits in candidates.values()):
        raise InputError(
            f"The model ends in a sigmoid on each of {classes} outputs, so it gives no probabilities of one class "
            "among them. If each image has one class, take the sigmoid off, and its logits are audited."
        )
    in_range = bool(((scores >= 0) & (scores <= 1)).all())
    if scores.shape[1] == 1:
        are_probabilities = in_range and bool(squashed)
    else:
        are_probabilities = in_range and _close(scores.sum(dim=1), torch.ones(len(scores)))
    if are_probabilities:
        logger.warning("The model's probabilities come from no single softmax, so their logarithms serve as logits.")
    return _Reading(place, classes, take_log=are_probabilities)


def _is_squashed(scores: Tensor, logits: Tensor) -> bool:
    """Whether `scores` are the probabilities that `logits` give, or their logarithms."""
    expected = _two_logits(logits).softmax(dim=1)[:, -scores.shape[1] :]
    # Compared as logarithms, since any two confident models have nearly the same probabilities.
    return any(p.min() >= 0 and _close(_log(p), _log(expected)) for p in (scores, scores.exp()))


def _two_logits(scores: Tensor) -> Tensor:
    return torch.cat([-scores / 2, scores / 2], dim=1) if scores.shape[1] == 1 else scores


def _both_classes(probabilities: Tensor) -> Tensor:
    return torch.cat([1 - probabilities, probabilities], dim=1) if probabilities.shape[1] == 1 else probabilities


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(torch.float32).tiny).log()


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= _TOLERANCE * (1 + second.abs().max()))
