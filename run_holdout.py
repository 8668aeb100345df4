"""Classification on a folder that training never saw: sections 3.2, 3.3 and 4.1 of "Beyond Accuracy".

With --data the defaults are the paper's protocol. Without it, a small preset runs on generated scenes.
"""

from weather.classify.section import Section
from weather.cli import options as arguments
from weather.cli import process as command
from weather.config import DEMO_STUDY, Study
from weather.data.collection import prepare
from weather.data.sources import list_data
from weather.data.splits import check_holdout, holdout_split
from weather.models.inputs import pick_device
from weather.models.weights import pretrained
from weather.report.page import write_report
from weather.runs.folder import default_out, open_run


@command.as_command()
def main(argv: list[str] | None = None) -> None:
    parser = arguments.script_parser(__doc__)
    arguments.add_data(parser)
    arguments.add_fits(parser)
    parser.add_argument("--holdout", metavar="FOLDER", help="the folder, town or run to test on (2_cars)")
    options = parser.parse_args(argv)
    study = arguments.settings_from(Study(models=("resnet18",)) if options.data else DEMO_STUDY, options)
    device = pick_device(options.device)

    with open_run(options.out or default_out(options.data, study.size), device.type == "cuda") as out:
        listing = list_data(options.data, out, study)
        check_holdout(listing, study.holdout)
        data = prepare(listing, out, study.size, skip_bad=options.skip_bad)

        # 3.2: the folder is the test set. Every group that touches it is purged from the rest, which is split 85/15.
        split = holdout_split(data, study.holdout).frozen_in(out / "holdout")
        section = Section(out / "holdout", split, study, pretrained(study.models, study.weights), device)

        # The networks are trained afresh, since those of the internal split have seen the folder.
        section.fit_networks()
        section.fit_baselines()

        section.test()
        write_report(out, "holdout")


if __name__ == "__main__":
    main()
