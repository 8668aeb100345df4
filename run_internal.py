"""Classification on the frozen internal split: sections 3.1 to 3.3 and 4.1 of "Beyond Accuracy".

With --data the defaults are the paper's protocol. Without it, a small preset runs on generated scenes.
"""

from weather.classify.section import Section
from weather.cli import options as arguments
from weather.cli import process as command
from weather.config import DEMO_STUDY, Study
from weather.data.collection import prepare
from weather.data.sources import list_data
from weather.data.splits import internal_split
from weather.models.inputs import pick_device
from weather.models.weights import pretrained
from weather.report.page import write_report
from weather.runs.folder import default_out, open_run


@command.as_command()
def main(argv: list[str] | None = None) -> None:
    parser = arguments.script_parser(__doc__)
    arguments.add_data(parser)
    arguments.add_fits(parser)
    options = parser.parse_args(argv)
    study = arguments.settings_from(Study() if options.data else DEMO_STUDY, options)
    device = pick_device(options.device)

    with open_run(options.out or default_out(options.data, study.size), device.type == "cuda") as out:
        # 3.1: read the layout, then decode, digest and hash every image once.
        listing = list_data(options.data, out, study)
        data = prepare(listing, out, study.size, skip_bad=options.skip_bad)

        # 3.2: whole similarity groups go to train, validation or test, and the split is frozen before any fit.
        split = internal_split(data).frozen_in(out / "internal")
        section = Section(out / "internal", split, study, pretrained(study.models, study.weights), device)

        # 3.3: validation macro-F1 selects each network's epoch and each colour baseline's setting.
        section.fit_networks()
        section.fit_baselines()

        # 4.1: the test split is scored in FP32.
        section.test()
        write_report(out, "internal")


if __name__ == "__main__":
    main()
