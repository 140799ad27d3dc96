"""The terminal and file output of `cascade-hqp evaluate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cascade_hqp.cli.terminal import print_message, print_table
from cascade_hqp.evaluation.comparison import Comparison, compare_evaluations
from cascade_hqp.evaluation.scoring import MISS_CAUSES, Evaluation
from cascade_hqp.report.evaluation_page import write_evaluation_report
from cascade_hqp.report.page import format_percent


def report_evaluation(
    evaluation: Evaluation, subject: str, json: Path | None, html: Path | None, save_results: Path | None
) -> None:
    title = f"{subject} ({evaluation.scores['split']})"
    print_message(f"{title}, {len(evaluation.dataset):,} images")
    _print_evaluation(evaluation)
    if json:
        evaluation.save_scores(json)
    if save_results:
        evaluation.save_results(save_results)
    if html:
        write_evaluation_report(evaluation, html, title=title)


def report_comparison(evaluations: Mapping[str, Evaluation], data: str, json: Path | None) -> None:
    comparison = compare_evaluations(evaluations)
    print_message(f"{data} ({comparison.scores['split']}), {comparison.scores['images']:,} images")
    _print_comparison(comparison)
    if json:
        comparison.save_scores(json)


def _print_comparison(comparison: Comparison) -> None:
    models = comparison.scores["models"]
    baseline_name, baseline = next(iter(models.items()))
    class_rows = [
        [name, f"{baseline['per_class'][name]['objects']:,}"]
        + [format_percent(model["per_class"][name]["ap"]) for model in models.values()]
        for name in comparison.scores["classes"]
    ]
    total_rows = [
        [key.upper(), "", *(format_percent(model[key]) for model in models.values())]
        for key in ("ap", "ap50", "ap75")
    ]
    print_message()
    print_table(["Class AP", "Objects", *models], class_rows, total_rows)
    print_message()
    for name, difference in comparison.scores["differences"].items():
        detail = "one labelled image gives no interval"
        if difference["interval"]:
            low, high = difference["interval"]
            suffix = ", which includes no difference" if low <= 0 <= high else ""
            detail = f"95% interval {100 * low:+.1f} to {100 * high:+.1f}{suffix}"
        print_message(f"{name} minus {baseline_name}: {100 * difference['ap']:+.1f} AP ({detail})")
    for note in comparison.notes:
        print_message(note)


def _print_evaluation(evaluation: Evaluation) -> None:
    scores = evaluation.scores
    at_threshold = scores["at_threshold"]
    classes = {name: row for name, row in scores["per_class"].items() if row["objects"]}
    overall = scores | {
        "objects": at_threshold["right"] + at_threshold["missed"],
        "voc07_ap50": scores["voc07_map50"],
    }

    def format_row(name: str, row: dict[str, Any]) -> list[str]:
        return [
            name,
            f"{row['objects']:,}",
            *(format_percent(row[key]) for key in ("ap", "ap50", "ap75", "voc07_ap50")),
        ]

    print_message()
    header = ["Class", "Objects", "AP", "AP50", "AP75", "VOC07"]
    print_table(header, [format_row(*item) for item in classes.items()], [format_row("All", overall)])
    print_message()
    for metric in ("ap", "ar"):
        sizes = (
            f"{size} {format_percent(scores[f'{metric}_{size}'])}" for size in ("small", "medium", "large")
        )
        print_message(f"{metric.upper()} by size: {', '.join(sizes)}")
    limits = dict.fromkeys((1, 10, scores["max_detections"]))
    print_message(
        "AR by the limit on detections: "
        + ", ".join(f"{format_percent(scores[f'ar{limit}'])} at {limit}" for limit in limits)
    )
    threshold_note = " (the best F1 here)" if at_threshold["chosen_on_this_data"] else ""
    print_message(
        f"At a score of {at_threshold['threshold']:.2f}{threshold_note}: "
        f"precision {format_percent(at_threshold['precision'])}, recall {format_percent(at_threshold['recall'])}, "
        f"{at_threshold['wrong']:,} wrong, {at_threshold['missed']:,} missed"
    )
    for cause, count in at_threshold["miss_causes"].items():
        if count is not None and at_threshold["missed"]:
            print_message(f"  {count:>6,} missed because {MISS_CAUSES[cause]}")
    for note in evaluation.notes:
        print_message(note)
