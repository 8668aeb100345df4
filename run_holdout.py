"""Classification on a folder that training never saw: sections 3.2, 3.3 and 4.1 of "Beyond Accuracy".

With --data the defaults are the paper's protocol. Without it, a small preset runs on generated scenes.
"""

from weather.cli import options
from weather.cli.process import as_command, interruptible

with interruptible():
    from weather.classify.protocol import fit_and_score_baselines, fit_networks, freeze_split, score_networks
    from weather.classify.tables import write_classification
    from weather.config import DEMO_CLASSIFY, ClassifyConfig
    from weather.data.collection import prepare
    from weather.data.sources import list_data
    from weather.data.splits import check_holdout, holdout_split
    from weather.models.runtime import choose_runtime
    from weather.models.weights import pretrained
    from weather.report.page import write_report
    from weather.runs.folder import default_out, open_run


@as_command()
def main(argv: list[str] | None = None) -> None:
    parser = options.script_parser(__doc__)
    options.add_data(parser)
    options.add_fits(parser)
    parser.add_argument("--holdout", metavar="FOLDER", help="the folder, town or run to test on (2_cars)")
    given = parser.parse_args(argv)
    config = options.config_from(ClassifyConfig(models=("resnet18",)) if given.data else DEMO_CLASSIFY, given)
    runtime = choose_runtime(given.device, given.accelerate)

    with open_run(given.out or default_out(given.data, config.size)) as out:
        listing = list_data(given.data, out, config)
        check_holdout(listing, config.holdout)
        data = prepare(listing, out, config.size, skip_bad=given.skip_bad, grouping=given.grouping)

        # 3.2: the folder is the test set. Every group that touches it is purged from the rest, which is split 85/15.
        split = holdout_split(data, config.holdout)
        store = freeze_split(out / "holdout", split, config)

        # 3.3: the networks are trained afresh, since those of the internal split have seen the folder.
        networks = fit_networks(store, split, pretrained(config.models, config.weights), config, runtime)
        tested = score_networks(store, networks, split, runtime) + fit_and_score_baselines(store, split)

        # 4.1: the tables of the held-out folder.
        write_classification(store, split, tested, config, runtime)
        write_report(out, "holdout")


if __name__ == "__main__":
    main()
