"""Classification on the frozen internal split: sections 3.1 to 3.3 and 4.1 of "Beyond Accuracy".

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
    from weather.data.splits import internal_split
    from weather.models.runtime import choose_runtime
    from weather.models.weights import pretrained
    from weather.report.page import write_report
    from weather.runs.folder import default_out, open_run


@as_command()
def main(argv: list[str] | None = None) -> None:
    parser = options.script_parser(__doc__)
    options.add_data(parser)
    options.add_fits(parser)
    given = parser.parse_args(argv)
    config = options.config_from(ClassifyConfig() if given.data else DEMO_CLASSIFY, given)
    runtime = choose_runtime(given.device, given.accelerate)

    with open_run(given.out or default_out(given.data, config.size)) as out:
        # 3.1: read the layout, then decode, digest and hash every image once.
        listing = list_data(given.data, out, config)
        data = prepare(listing, out, config.size, skip_bad=given.skip_bad, grouping=given.grouping)

        # 3.2: whole similarity groups go to train, validation or test, and the split is frozen before any fit.
        split = internal_split(data)
        store = freeze_split(out / "internal", split, config)

        # 3.3: validation macro-F1 selects each network's epoch and each colour baseline's setting.
        networks = fit_networks(store, split, pretrained(config.models, config.weights), config, runtime)
        tested = score_networks(store, networks, split, runtime) + fit_and_score_baselines(store, split)

        # 4.1: the tables of the test split.
        write_classification(store, split, tested, config, runtime)
        write_report(out, "internal")


if __name__ == "__main__":
    main()
