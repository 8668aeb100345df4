"""An audit's CSV files, tables and example pictures, from whatever its folder holds."""

from dataclasses import asdict

import numpy as np

from weather.audit import summary
from weather.audit.audit import Audit
from weather.audit.case import METHODS
from weather.classify.intervals import accuracy_estimate
from weather.classify.metrics import scores
from weather.models.inputs import Preprocessing
from weather.runs import ranks
from weather.runs.files import Arrays, Row, read_json, write_arrays, write_csv
from weather.runs.folder import write_results
from weather.sanity import MARGIN

RANDOMIZATION_COLUMNS = ("path", "method", "reset", "representation", "spearman", "null", "excess", "correct", "group")


def write_audit(audit: Audit) -> None:
    ranks.on_first(lambda: _write(audit))


def _write(audit: Audit) -> None:
    folder, panel, subject = audit.folder, audit.panel, audit.subject
    resets = ["classifier", *audit.cascade_resets(), "all", summary.NULL]
    by_reset = {reset: audit.saved_rows(f"reset-{reset}", panel.randomized) for reset in resets}
    randomization = summary.with_null([row for rows in by_reset.values() for row in rows])
    integration = _integration_rows(audit, [reset for reset in resets[:-1] if by_reset[reset]])
    masking = audit.saved_rows("masking", panel.cases)
    regions = audit.saved_rows("regions", panel.cases)
    node_change = audit.saved_rows("node-change", panel.randomized)

    cases = [
        {"path": case.path, "label": case.label, "predicted": case.predicted, "correct": case.correct}
        | {"randomized": case in panel.randomized, "group": case.group, "maps": f"maps/{case.id}-trained.npz"}
        for case in panel.cases
    ]
    files = {"panel": cases, "integration": integration, "masking": masking, "regions": regions, "nodes": node_change}
    for name, rows in files.items():
        if rows:
            write_csv(folder / f"{name}.csv", rows)
    write_csv(folder / "randomization.csv", randomization, RANDOMIZATION_COLUMNS)
    write_arrays(folder / "pictures.npz", _examples(audit))

    failed, failed_any = (summary.failures(integration, weights) for weights in (["trained"], summary.PAPER_WEIGHTS))
    steps = subject.preprocessing
    record = {
        "settings": {"nodes": audit.checks.nodes, "per_class": audit.checks.per_class}
        | {"max_errors": audit.checks.max_errors, "margin": MARGIN},
        "digests": audit.digests | {"panel": panel.digest},
        "data": audit.data.summary(),
        "subject": subject.about
        | {"classes": subject.classes, "layer": subject.layer, "classifier": subject.classifier, "input": [*audit.size]}
        | {"preprocessing": asdict(steps) if isinstance(steps, Preprocessing) else None}
        | {"channel_means": subject.channel_means},
        "pool": _pool_scores(audit),
        "panel": {
            "correct": sum(case.correct for case in panel.cases),
            "errors": sum(not case.correct for case in panel.cases),
            "randomized": len(panel.randomized),
            "common_correct": sum(case.correct and case.path not in failed for case in panel.cases),
            "common_errors": sum(not case.correct and case.path not in failed for case in panel.cases),
            "common_randomized": sum(case.path not in failed_any for case in panel.randomized),
            "cuts": audit.cuts(),
        },
        "integration": summary.integration_table(integration, audit.checks.nodes),
        "masking": summary.masking_table(masking, failed),
        "reversals": summary.reversal_table(masking),
        "randomization": summary.randomization_table(randomization, failed_any),
        "regions": summary.region_table(regions),
        "node_change": summary.node_change_table(node_change),
        "roar": [read_json(path) for path in sorted(folder.glob("roar/*.json"))],
    }
    write_results(folder, record)


def _integration_rows(audit: Audit, resets: list[str]) -> list[Row]:
    return [
        {"path": case.path, "weights": weights, "reference": reference}
        | {name: maps[f"ig-{reference}-{name}"].item() for name in ("nodes", "residual", "converged")}
        for weights in ["trained", *resets]
        for case in (audit.panel.cases if weights == "trained" else audit.panel.randomized)
        if (maps := audit.maps(case, weights))
        for reference in audit.subject.references
    ]


def _pool_scores(audit: Audit) -> Row:
    cases, classes = audit.candidates, list(audit.subject.classes)
    labels, predicted = np.array([(classes.index(case.label), case.target) for case in cases]).T
    return (
        {"description": audit.pool.description, "images": len(cases)}
        | scores(labels, predicted, len(classes))
        | {"macro_classes": [classes[label] for label in np.unique(labels)]}
        | {"accuracy_interval": accuracy_estimate(labels == predicted, [case.group for case in cases])}
    )


def _examples(audit: Audit) -> Arrays:
    """The first correct prediction and the first error, of one true class where the panel allows it."""
    errors = [case for case in audit.panel.cases if not case.correct][:1]
    correct = [case for case in audit.panel.cases if case.correct]
    shown = sorted(correct, key=lambda case: bool(errors) and case.label != errors[0].label)[:1] + errors
    maps = [audit.maps(case) for case in shown]
    return {
        "rgb": np.array([audit.subject.rgb(audit.input(case))[0].permute(1, 2, 0).cpu().numpy() for case in shown]),
        "titles": np.array([f"true {case.label}\npredicted {case.predicted}" for case in shown]),
        **{method: np.array([found[method] for found in maps]) for method in METHODS},
    }
