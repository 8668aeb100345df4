"""Weather-aware domain adaptation: "Weather-Aware Domain Adaptation for Street-View Weather Recognition".

With --source and --target the defaults are the paper's protocol, except that target labels only score the result.
Without them, a small preset runs on generated scenes.
"""

import argparse
from pathlib import Path

from weather import demo
from weather.adapt.results import write_adaptation
from weather.adapt.section import AdaptationSection
from weather.cli import options as arguments
from weather.cli import process as command
from weather.config import ADAPTATION_METHODS, DEMO_ADAPTATION, Adaptation
from weather.data.domains import list_domains, prepare_domains
from weather.data.sources import write_demo
from weather.models.inputs import pick_device
from weather.models.weights import SECOND_PAPER, pretrained
from weather.report.page import write_report
from weather.runs.folder import default_out, open_run


@command.as_command()
def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    sources, targets = options.source, options.target
    settings = arguments.settings_from(Adaptation() if sources else DEMO_ADAPTATION, options)
    device = pick_device(options.device)

    with open_run(options.out or default_out(targets and targets[0], settings.size), device.type == "cuda") as out:
        if not sources:
            images = write_demo(out / "demo-domains", demo.domains(settings.demo_frames), settings.size)
            sources, targets = [images / "source"], [images / "target"]

        # The benchmark: pooled sources under shared class names, less any image that is also in the target.
        listings = list_domains(sources, targets, options.target_test, settings.classes)
        domains = prepare_domains(listings, out, settings.size, options.skip_bad)
        starts = pretrained(settings.backbones, settings.weights, SECOND_PAPER)
        section = AdaptationSection(out / "adda", domains, settings, starts, device)

        # Phase 1: the source encoder and the classifier, by class-weighted cross-entropy.
        section.train_sources()

        # In place of the target labels that the paper stops early on, pseudo-labels judge every epoch.
        section.build_teachers()

        # Phase 2: a copy of the source model is adapted by each method, and `auto` takes the best candidate.
        section.adapt()
        section.choose_auto()

        # Tables I, III and IV, the spread over seeds, and t-SNE.
        write_adaptation(section)
        write_report(out, "adda")


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = arguments.script_parser(__doc__)
    add = parser.add_argument
    add("--source", type=Path, nargs="+", metavar="PATH", help="labelled folders or CSVs, pooled (the demo)")
    add("--target", type=Path, nargs="+", metavar="PATH", help="the images to adapt to; labels are optional")
    add("--target-test", type=Path, nargs="+", default=[], metavar="PATH", help="labelled images that are only scored")
    add("--classes", nargs="+", metavar="NAME", help="keep only these (all that the sources have)")
    arguments.add_fits(parser, "--backbones")
    add("--methods", nargs="+", choices=ADAPTATION_METHODS, metavar="METHOD", help=", ".join(ADAPTATION_METHODS))
    add("--adapt-epochs", type=arguments.whole(1, 10_000), metavar="N", help="epochs of adaptation (30)")
    add("--adapt-rate", type=arguments.positive, metavar="RATE", help="Adam's, for the adversarial methods (5e-5)")
    add("--condition-on", choices=["probabilities", "logits"], help="what the discriminator sees of the prediction")
    add("--select", choices=["label-free", "oracle"], help="oracle is the paper's protocol, which uses target labels")
    arguments.add_demo_frames(parser, least=25)
    options = parser.parse_args(argv)
    if bool(options.source) != bool(options.target):
        parser.error("give both --source and --target, or neither for the demo")
    return options


if __name__ == "__main__":
    main()
