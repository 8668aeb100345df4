"""The audit of a classifier's explanations: sections 3.4, 3.5 and 4.2 to 4.4 of "Beyond Accuracy".

It audits the seed-42 ResNet-18 in --out, and trains it first if it is not there; or it audits --checkpoint.
With --data the defaults are the paper's protocol. Without it, a small preset runs on generated scenes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from weather.audit.audit import Audit
from weather.audit.case import METHODS
from weather.audit.panel import choose_pool
from weather.audit.results import write_audit
from weather.audit.roar import remove_and_retrain
from weather.audit.subject import Subject
from weather.classify.section import Section, model_path
from weather.cli import options as arguments
from weather.cli import process as command
from weather.config import DEMO_CHECKS, DEMO_STUDY, Checks, Study
from weather.data.collection import prepare
from weather.data.regions import find_regions, parse_region_ids
from weather.data.sources import list_data
from weather.data.splits import internal_split
from weather.models.checkpoint import load_checkpoint, read_card
from weather.models.inputs import pick_device
from weather.models.weights import pretrained
from weather.report.page import write_report
from weather.runs.folder import default_out, open_run

ARCH, SEED = "resnet18", 42  # the paper's designated model


@command.as_command()
def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    checks = arguments.settings_from(Checks() if options.data else DEMO_CHECKS, options)
    study = arguments.settings_from(
        replace(Study() if options.data else DEMO_STUDY, models=(ARCH,), seeds=(SEED,)), options
    )
    device = pick_device(options.device)
    if options.checkpoint:
        model, card = load_checkpoint(options.checkpoint, **arguments.foreign(options))
        study = replace(study, size=card.preprocessing.size, resize=card.preprocessing.resize)

    with open_run(options.out or default_out(options.data, study.size), device.type == "cuda") as out:
        designated = model_path(out / "internal", ARCH, SEED)
        is_fitted = not options.checkpoint and designated.exists()
        if is_fitted:  # options that are left out are those that it was trained with
            study = arguments.settings_from(read_card(designated).as_study(study), options)
        listing = list_data(options.data, out, study)
        regions = find_regions(listing, options.regions, parse_region_ids(options.region_ids))

        if options.checkpoint:
            data = prepare(listing, out, study.size, study.resize, options.skip_bad)
        else:
            # 3.1 to 3.3, as in run_internal.py, for the one designated model.
            data = prepare(listing, out, study.size, skip_bad=options.skip_bad)
            split = internal_split(data).frozen_in(out / "internal")
            needs_start = not is_fitted or options.weights or options.resize or checks.roar
            starts = pretrained(study.models, study.weights) if needs_start else []
            section = Section(out / "internal", split, study, starts, device)
            section.fit_networks()
            section.fit_baselines()
            section.test()
            model, card = load_checkpoint(designated)

        # 3.4: a fixed panel of correct predictions of each class, and the errors. Each keeps its predicted class.
        pool = choose_pool(data, card.data_digest, card.test_images)
        subject = Subject.from_card(model, card, device, data.channel_means(pool.indices))
        audit = Audit(out / "xai", subject, data, pool, checks)

        # 3.4: Grad-CAM, and IG from black and from the mean colour, with more nodes until equation 1 holds.
        audit.explain()

        # 3.5: mask the top 5, 10, 15 and 25 of 49 cells with each fill, against ten random rankings.
        audit.mask()

        # 3.5: explain again after resetting the classifier, then everything, and correlate each representation.
        audit.randomize("classifier", [subject.classifier])
        audit.randomize("all", [""])

        # Section 5's controls, which the paper calls for and does not run.
        audit.controls(regions)
        if checks.roar:
            remove_and_retrain(audit, split, starts[0], card)

        # 4.2 to 4.4: the tables, for the full panel and for the common subsets.
        write_audit(audit)
        write_report(out, "xai")


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = arguments.script_parser(__doc__)
    arguments.add_data(parser)
    arguments.add_nodes(parser)
    add, count = parser.add_argument, arguments.whole(1, 100_000)
    add("--per-class", type=count, metavar="N", help="correct predictions of each class in the panel (10)")
    add("--max-errors", type=count, metavar="N", help=f"the most errors in the panel ({Checks.max_errors})")
    add("--regions", type=Path, metavar="DIR", help="label images, to compare regions' attribution with their area")
    add("--region-ids", nargs="+", metavar="NAME=ID,ID", help="what their values mean (Cityscapes label ids)")
    add("--cascade", action="store_true", help="also reset the network stage by stage")
    add("--node-change", action="store_true", help="also measure IG's pixelwise change between node counts")
    add("--roar", nargs="*", choices=METHODS, metavar="METHOD", help="also remove and retrain (grad-cam)")
    add("--checkpoint", type=Path, metavar="FILE", help="audit this model, with no training")
    arguments.add_foreign(parser)
    options = parser.parse_args(argv)
    options.roar = ["grad-cam"] if options.roar == [] else options.roar
    unused = ("epochs", "weights", "resize", "roar") if options.checkpoint else ("arch", "class_names", "mean", "std")
    for name in unused:
        if getattr(options, name):
            parser.error(
                f"--{name.replace('_', '-')} has no use with{'' if options.checkpoint else 'out'} --checkpoint"
            )
    return options


if __name__ == "__main__":
    main()
