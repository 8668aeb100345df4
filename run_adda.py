"""Weather-aware domain adaptation: "Weather-Aware Domain Adaptation for Street-View Weather Recognition".

With --source and --target the defaults are the paper's protocol, except that target labels only score the result.
Without them, a small preset runs on generated scenes.
"""

import argparse
from pathlib import Path

from weather.cli import options
from weather.cli.process import as_command, interruptible

with interruptible():
    from weather import demo
    from weather.adapt.adda import adversarial_methods
    from weather.adapt.domains import list_domains, prepare_domains
    from weather.adapt.ours import our_methods
    from weather.adapt.protocol import adapt, choose_auto, freeze_domains, label_target, train_sources
    from weather.adapt.tables import write_adaptation
    from weather.config import ADAPTATION_METHODS, DEMO_ADAPT, AdaptConfig
    from weather.data.sources import write_demo
    from weather.models.runtime import choose_runtime
    from weather.models.weights import SECOND_PAPER, pretrained
    from weather.report.page import write_report
    from weather.runs.folder import default_out, open_run


@as_command()
def main(argv: list[str] | None = None) -> None:
    given = parse_options(argv)
    config = options.config_from(AdaptConfig() if given.source else DEMO_ADAPT, given)
    runtime = choose_runtime(given.device, given.accelerate)

    with open_run(given.out or default_out(given.target and given.target[0], config.size)) as out:
        if not given.source:
            images = write_demo(out / "demo-domains", demo.domains(config.demo_frames), config.size)
            given.source, given.target = [images / "source"], [images / "target"]

        # The benchmark: pooled sources under shared class names, less any image that is also in the target.
        listings = list_domains(given.source, given.target, given.target_test, config.classes)
        domains = prepare_domains(listings, out, config.size, given.skip_bad, given.grouping)
        store = freeze_domains(out / "adda", domains, config)

        # Phase 1: the source encoder and the classifier, by class-weighted cross-entropy.
        starts = pretrained(config.backbones, config.weights, SECOND_PAPER)
        sources = train_sources(store, domains, starts, config, runtime)

        # In place of the target labels that the paper stops early on, pseudo-labels judge every epoch.
        teachers = label_target(store, domains, starts, sources, config, runtime)

        # Phase 2: a copy of each source model is adapted by each method, and `auto` takes the best of ours.
        methods = adversarial_methods(config) | our_methods(config)
        adapted = adapt(store, domains, sources, teachers, methods, config, runtime)
        if "auto" in config.methods:
            choose_auto(store, adapted, config)

        # Tables I, III and IV, the spread over seeds, and t-SNE.
        write_adaptation(store, domains, config, runtime)
        write_report(out, "adda")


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
    add("--condition-on", choices=["probabilities", "logits"], help="what the discriminator sees of the prediction")
    add("--select", choices=["label-free", "oracle"], help="oracle is the paper's protocol, which uses target labels")
    options.add_demo_frames(parser, least=25)
    given = parser.parse_args(argv)
    if bool(given.source) != bool(given.target):
        parser.error("give both --source and --target, or neither for the demo")
    return given


if __name__ == "__main__":
    main()
