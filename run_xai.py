"""The audit of a classifier's explanations: sections 3.4, 3.5 and 4.2 to 4.4 of "Beyond Accuracy".

It audits the seed-42 ResNet-18 in --out, and trains it first if it is not there; or it audits --checkpoint.
With --data the defaults are the paper's protocol. Without it, a small preset runs on generated scenes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from weather.cli import options
from weather.cli.process import as_command, interruptible

with interruptible():
    from weather.audit.model import layers_to_audit
    from weather.audit.protocol import audit_explanations
    from weather.audit.results import write_audit
    from weather.audit.roar import remove_and_retrain
    from weather.classify.protocol import (
        checkpoint_name,
        fit_and_score_baselines,
        fit_networks,
        freeze_split,
        score_networks,
    )
    from weather.classify.tables import write_classification
    from weather.cli.inputs import named_model
    from weather.config import DEMO_AUDIT, DEMO_CLASSIFY, METHODS, AuditConfig, ClassifyConfig
    from weather.data.collection import prepare
    from weather.data.regions import find_regions, parse_region_ids
    from weather.data.sources import list_data
    from weather.data.splits import internal_split
    from weather.models.checkpoint import CHECKPOINT, read_checkpoint
    from weather.models.opening import from_checkpoint
    from weather.models.runtime import choose_runtime
    from weather.models.scoring import check_classes
    from weather.models.weights import pretrained
    from weather.report.page import write_report
    from weather.runs.folder import default_out, open_run

ARCH, SEED = "resnet18", 42  # the paper's designated model


@as_command()
def main(argv: list[str] | None = None) -> None:
    given = parse_options(argv)
    config = options.config_from(AuditConfig() if given.data else DEMO_AUDIT, given)
    preset = replace(ClassifyConfig() if given.data else DEMO_CLASSIFY, models=(ARCH,), seeds=(SEED,))
    if given.checkpoint:
        audit_checkpoint(given, config, preset)
    else:
        audit_designated_model(given, config, preset)


def audit_designated_model(given: argparse.Namespace, config: AuditConfig, preset: ClassifyConfig) -> None:
    runtime = choose_runtime(given.device, given.accelerate)
    with open_run(given.out or default_out(given.data, given.size or preset.size)) as out:
        path = out / "internal" / checkpoint_name(ARCH, SEED)
        training = options.config_from(as_trained(path, preset) if path.exists() else preset, given)
        listing = list_data(given.data, out, training)
        regions = find_regions(listing, given.regions, parse_region_ids(given.region_ids))

        # 3.1 to 3.3, as in run_internal.py. A model that is there needs its starting weights only to train others.
        data = prepare(listing, out, training.size, skip_bad=given.skip_bad, grouping=given.grouping)
        split = internal_split(data)
        store = freeze_split(out / "internal", split, training)
        trains = not path.exists() or given.weights or given.resize or config.roar
        starts = pretrained(training.models, training.weights) if trains else []
        networks = fit_networks(store, split, starts, training, runtime)
        tested = score_networks(store, networks, split, runtime) + fit_and_score_baselines(store, split)
        write_classification(store, split, tested, training, runtime)
        checkpoint = store.unit(checkpoint_name(ARCH, SEED), CHECKPOINT).load()
        model = from_checkpoint(checkpoint, runtime)

        # 3.4 and 3.5: the panel, Grad-CAM and IG, masking, and the two resets.
        audit = audit_explanations(out / "xai", model, layers_to_audit(model), data, config, regions)
        if config.roar:
            remove_and_retrain(audit, split, starts[0], checkpoint.info)

        # 4.2 to 4.4: the tables, for the full panel and for the common subsets.
        write_audit(audit)
        write_report(out, "xai")


def audit_checkpoint(given: argparse.Namespace, config: AuditConfig, preset: ClassifyConfig) -> None:
    model = named_model(given.checkpoint, given)
    layers = layers_to_audit(model)
    size, resize = model.cached_as
    with open_run(given.out or default_out(given.data, size)) as out:
        listing = list_data(given.data, out, replace(options.config_from(preset, given), size=size))
        check_classes(listing, model.classes)
        regions = find_regions(listing, given.regions, parse_region_ids(given.region_ids))
        data = prepare(listing, out, size, resize, given.skip_bad, given.grouping)
        write_audit(audit_explanations(out / "xai", model, layers, data, config, regions))
        write_report(out, "xai")


def as_trained(path: Path, preset: ClassifyConfig) -> ClassifyConfig:
    """Options that are left out are those that the model in the run folder was trained with."""
    info = read_checkpoint(path).info
    recipe, start = info.training.recipe, f"{info.arch}={info.training.start}"
    return replace(preset, size=info.preprocessing.size, epochs=recipe.epochs, batch=recipe.batch, weights=(start,))


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = options.script_parser(__doc__)
    options.add_data(parser)
    options.add_nodes(parser)
    add, count = parser.add_argument, options.whole(1, 100_000)
    add("--per-class", type=count, metavar="N", help="correct predictions of each class in the panel (10)")
    add("--max-errors", type=count, metavar="N", help=f"the most errors in the panel ({AuditConfig.max_errors})")
    add("--regions", type=Path, metavar="DIR", help="label images, to compare regions' attribution with their area")
    add("--region-ids", nargs="+", metavar="NAME=ID,ID", help="what their values mean (Cityscapes label ids)")
    add("--cascade", action="store_true", help="also reset the network stage by stage")
    add("--node-change", action="store_true", help="also measure IG's pixelwise change between node counts")
    add("--roar", nargs="*", choices=METHODS, metavar="METHOD", help="also remove and retrain (grad-cam)")
    add("--checkpoint", metavar="MODEL", help="audit this model, with no training")
    options.add_model_options(parser)
    given = parser.parse_args(argv)
    if given.roar == []:
        given.roar = ["grad-cam"]
    if given.checkpoint:
        options.refuse(parser, given, ["epochs", "batch", "weights", "resize", "roar"], "with --checkpoint")
    else:
        options.refuse(parser, given, ["arch", "class_names", "mean", "std", "transform_input"], "without --checkpoint")
    return given


if __name__ == "__main__":
    main()
