"""Weather-aware domain adaptation: "Weather-Aware Domain Adaptation for Street-View Weather Recognition".

With --source and --target the defaults are the paper's protocol, except that target labels only score the result,
and for --adapt-momentum, --discriminator-steps and --confidence.
Without them, a small preset runs on generated scenes. With --checkpoint, a model of your own is adapted.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from weather.cli import options
from weather.cli.process import as_command, interruptible

with interruptible():
    from weather import demo
    from weather.adapt.adda import adversarial_methods
    from weather.adapt.domains import list_domains, list_for_model, prepare_domains, prepare_for_model
    from weather.adapt.handover import check_free, decide, write_recommended, write_to_label
    from weather.adapt.ours import our_methods
    from weather.adapt.protocol import adapt, choose_auto, freeze_domains, label_target, train_sources
    from weather.adapt.scoring import fitted_models, saved_sources
    from weather.adapt.sources import given_source
    from weather.adapt.tables import write_adaptation, write_decision
    from weather.adapt.vision_language import open_vision_language_model
    from weather.cli.inputs import named_model
    from weather.config import ADAPTATION_METHODS, ADVERSARIAL, DEMO_ADAPT, OWN_MODEL, TEACHER, AdaptConfig
    from weather.data.sources import write_demo
    from weather.errors import InputError
    from weather.models.runtime import choose_runtime
    from weather.models.weights import SECOND_PAPER, pretrained
    from weather.report.page import write_report
    from weather.runs.folder import default_out, open_run

logger = logging.getLogger("weather")


@as_command()
def main(argv: list[str] | None = None) -> None:
    given = parse_options(argv)
    if given.checkpoint:
        adapt_given_model(given, options.config_from(OWN_MODEL, given))
    else:
        run_benchmark(given, options.config_from(AdaptConfig() if given.source else DEMO_ADAPT, given))


def run_benchmark(given: argparse.Namespace, config: AdaptConfig) -> None:
    runtime = choose_runtime(given.device, given.accelerate)

    with open_run(given.out or default_out(given.target and given.target[0], config.size)) as out:
        if not given.source:
            images = write_demo(out / "demo-domains", demo.domains(config.demo_frames), config.size)
            given.source, given.target = [images / "source"], [images / "target"]

        # The benchmark: pooled sources under shared class names, less any image that is also in the target.
        listings = list_domains(given.source, given.target, given.target_test, config.classes)
        domains = prepare_domains(listings, out, config.size, given.skip_bad, given.grouping)
        vision_language = open_vision_language_model(config.teacher, runtime) if config.needs_teacher else None
        starts = pretrained(config.backbones, config.weights, SECOND_PAPER)
        store = freeze_domains(out / "adda", domains, config)

        # Phase 1: the source encoder and the classifier, by class-weighted cross-entropy.
        sources = train_sources(store, domains, starts, config, runtime)

        # In place of the target labels that the paper stops early on, pseudo-labels judge every epoch.
        teachers = label_target(store, domains, sources, vision_language)

        # Phase 2: a copy of each source model is adapted by each method, and `auto` takes the best of ours.
        methods = adversarial_methods(config) | our_methods(config)
        adapted = adapt(store, domains, sources, teachers, methods, config)
        if "auto" in config.methods:
            choose_auto(store, adapted, config)

        # Tables I, III and IV, the spread over seeds, and t-SNE.
        models = fitted_models(store, saved_sources(store, domains, runtime), domains, config.select)
        write_adaptation(store, domains, models, config, runtime)
        write_report(out, "adda")


def adapt_given_model(given: argparse.Namespace, config: AdaptConfig) -> None:
    if not given.source:
        config = without_source(config)
    model = named_model(given.checkpoint, given)
    config = replace(config, size=model.cached_as[0])

    with open_run(given.out or default_out(given.target[0], config.size)) as out:
        listings = list_for_model(model.classes, given.source or [], given.target, given.target_test)
        domains = prepare_for_model(model, listings, out, given.skip_bad, given.grouping)
        vision_language = open_vision_language_model(config.teacher, model.runtime) if config.needs_teacher else None
        store = freeze_domains(out / "adda", domains, config, model)
        check_free(store)

        # The model takes the place of phase 1.
        sources = [given_source(store, model, config.seeds[0], domains)]
        teachers = label_target(store, domains, sources, vision_language)
        adapted = adapt(store, domains, sources, teachers, adversarial_methods(config) | our_methods(config), config)
        if "auto" in config.methods:
            choose_auto(store, adapted, config)

        # Deploy, keep, or label the frames that would settle it.
        models = fitted_models(store, sources, domains, config.select)
        decided = decide(store, domains, models, config.select)
        write_to_label(store, domains.target, decided.to_label)
        decided.decision.weights = write_recommended(store, decided.recommended, given.checkpoint)
        write_decision(store, domains, models, decided, config, model.runtime)
        write_report(out, "adda")


def without_source(config: AdaptConfig) -> AdaptConfig:
    """A discriminator needs source images to tell the target's from."""
    needy = [method for method in config.methods if method in ADVERSARIAL]
    config = replace(config, methods=tuple(method for method in config.methods if method not in needy))
    if needy and not config.trained_methods:
        raise InputError(f"{' and '.join(needy)} cannot run without --source. Give it, or choose --methods auto.")
    if needy:
        logger.info("Without --source, %s will not run.", " and ".join(needy))
    return config


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = options.script_parser(__doc__)
    add = parser.add_argument
    add("--source", type=Path, nargs="+", metavar="PATH", help="labelled folders or CSVs, pooled (the demo)")
    add("--target", type=Path, nargs="+", metavar="PATH", help="the images to adapt to; labels are optional")
    add("--target-test", type=Path, nargs="+", default=[], metavar="PATH", help="labelled images that are only scored")
    add("--classes", nargs="+", metavar="NAME", help="keep only these (all that the sources have)")
    options.add_fits(parser, "--backbones")
    add("--methods", nargs="+", choices=ADAPTATION_METHODS, metavar="METHOD", help=", ".join(ADAPTATION_METHODS))
    add("--adapt-epochs", type=options.whole(1, 10_000), metavar="N", help="epochs of adaptation (30)")
    add("--adapt-rate", type=options.positive, metavar="RATE", help="Adam's, for the adversarial methods (5e-5)")
    add("--adapt-momentum", type=fraction, metavar="BETA", help="Adam's first beta there (0)")
    add("--discriminator-steps", type=options.whole(1, 100), metavar="N", help="to each of the encoder's (5)")
    add("--confidence", type=fraction, metavar="P", help="the least at which a target image trains the encoder (0)")
    add("--condition-on", choices=["probabilities", "logits"], help="what the discriminator sees of the prediction")
    add("--select", choices=["label-free", "oracle"], help="oracle is the paper's protocol, which uses target labels")
    add("--teacher", metavar="HUB_ID|FOLDER", help=f"the SigLIP or CLIP model that labels the target ({TEACHER})")
    options.add_demo_frames(parser, least=25)
    add("--checkpoint", metavar="MODEL", help="adapt this model; --source is then optional")
    options.add_model_options(parser)
    given = parser.parse_args(argv)
    if given.checkpoint:
        options.refuse(parser, given, ["epochs", "weights", "backbones", "classes", "demo_frames"], "with --checkpoint")
        if not given.target or len(given.seeds or []) > 1:
            parser.error("--checkpoint needs --target, and takes one seed")
    else:
        options.refuse(parser, given, ["arch", "class_names", "mean", "std", "transform_input"], "without --checkpoint")
        if bool(given.source) != bool(given.target):
            parser.error("give --target with --source or --checkpoint, or none of them for the demo")
    return given


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to below 1")
    return float(text)


if __name__ == "__main__":
    main()
