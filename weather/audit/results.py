"""An audit's `results.json`, CSV files and pictures."""

from collections.abc import Sequence

from weather.audit import tables
from weather.audit.controls import with_null
from weather.audit.panel import Case
from weather.audit.pictures import audit_pictures
from weather.audit.protocol import Audit
from weather.audit.work import Rows
from weather.config import Preprocessing
from weather.models.scoring import labels_for, pool_scores, predictions_csv
from weather.records.audit import AuditPictures, AuditResults, Integration, ModelSummary, PanelSummary, Retrained
from weather.records.common import Record
from weather.runs.folder import versions
from weather.runs.formats import CsvRow, array_format, encode_csv, json_format, plain
from weather.sanity import MARGIN


def write_audit(audit: Audit) -> AuditResults:
    store, data, panel = audit.work.store, audit.work.data, audit.panel
    integrations = integration_rows(audit)
    panel_rows: list[CsvRow] = [
        {
            "path": case.path,
            "label": case.label,
            "predicted": case.predicted,
            "correct": case.correct,
            "randomized": case in panel.randomized,
            "group": case.group,
            "maps": f"maps/{audit.maps['trained'][case].path.name}",
        }
        for case in panel.cases
    ]
    store.publish("panel.csv", encode_csv(panel_rows))
    classes = audit.work.audited.model.classes
    store.publish("predictions.csv", predictions_csv(data, audit.pool, audit.probabilities, classes))
    by_case: dict[str, Sequence[tuple[Case, Record]]] = {
        "integration": integrations,
        "masking": audit.masking,
        "randomization": with_null(audit.correlations),
        "regions": audit.regions,
        "nodes": audit.node_change,
    }
    for name, rows in by_case.items():
        if rows:
            lines = [{"path": c.path, **plain(row), "correct": c.correct, "group": c.group} for c, row in rows]
            store.publish(f"{name}.csv", encode_csv(lines))
        else:
            store.withdraw(f"{name}.csv")
    store.publish("pictures.npz", array_format(AuditPictures).encode(audit_pictures(audit)))
    results = audit_results(audit, integrations)
    store.publish_results(results)
    return results


def integration_rows(audit: Audit) -> Rows[Integration]:
    return [
        (
            case,
            Integration(weights=weights, reference=name, nodes=ig.nodes, residual=ig.residual, converged=ig.converged),
        )
        for weights, saved in audit.maps.items()
        for case, maps in saved.items()
        for name, ig in maps.load().ig.items()
    ]


def audit_results(audit: Audit, integrations: Rows[Integration]) -> AuditResults:
    store, audited, data, panel, config = (
        audit.work.store,
        audit.work.audited,
        audit.work.data,
        audit.panel,
        audit.config,
    )
    model, labels = audited.model, labels_for(audited.model, data)[audit.pool.indices]
    failed = tables.failures(integrations, ["trained"])
    failed_any = tables.failures(integrations, tables.PAPER_WEIGHTS)
    return AuditResults(
        versions=versions(),
        settings={
            "nodes": config.nodes,
            "per_class": config.per_class,
            "max_errors": config.max_errors,
            "margin": MARGIN,
        },
        digests={
            "data": data.digest,
            "weights": model.weights_digest,
            "split": store.conditions["split"],
            "panel": panel.digest,
        },
        data=data.summary(),
        device=model.runtime.device.type,
        precision=str(model.inputs.dtype).removeprefix("torch."),
        subject=ModelSummary(
            model=model.name,
            classes=model.classes,
            layer=audited.layers.cam,
            classifier=audited.layers.classifier,
            input=list(model.inputs.size),
            preprocessing=model.preprocessing if isinstance(model.preprocessing, Preprocessing) else None,
            channel_means=list(audited.channel_means),
            channel_means_from="its training split" if model.info else "the audited images",
        ),
        pool=pool_scores(data, audit.pool, labels, audit.probabilities.argmax(axis=1), model.classes),
        panel=PanelSummary(
            correct=sum(case.correct for case in panel.cases),
            errors=sum(not case.correct for case in panel.cases),
            randomized=len(panel.randomized),
            common_correct=sum(case.correct and case not in failed for case in panel.cases),
            common_errors=sum(not case.correct and case not in failed for case in panel.cases),
            common_randomized=sum(case not in failed_any for case in panel.randomized),
            cuts=panel.cuts,
        ),
        integration=tables.integration_table(integrations, config.nodes),
        masking=tables.masking_table(audit.masking, failed),
        masking_by_class=tables.class_masking_table(audit.masking),
        reversals=tables.reversal_table(audit.masking),
        randomization=tables.randomization_table(
            with_null(audit.correlations), with_null(audit.more_grad_cam), failed_any
        ),
        regions=tables.region_table(audit.regions),
        node_change=tables.node_change_table(audit.node_change),
        roar=[unit.load() for unit in store.saved("roar/*.json", json_format(Retrained))],
    )
