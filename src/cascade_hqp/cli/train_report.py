"""What `cascade-hqp train` prints and writes beside the checkpoint when it has finished."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cascade_hqp.cli.terminal import print_message, print_table

if TYPE_CHECKING:
    from cascade_hqp.training.checkpoint import FusionSummary
    from cascade_hqp.training.held_out import HeldOutEvaluation, ImageLabelIssues
    from cascade_hqp.training.run import TrainingResult

REPORT_NAME = "report.html"

type Scores = dict[str, float] | None
# The title, the scores and the seconds for an image of one way to run a model.
type ScoreRow = tuple[str, Scores, float | None]


def print_training_result(result: "TrainingResult") -> None:
    weights = f"epoch {result.epoch}" if result.method == "trained" else f"the {result.method} model"
    threshold = result.scores["score_threshold"]
    print_message(f"Saved {weights} in {result.directory}, with a score threshold of {threshold:.2f}.")
    if result.score_note:
        print_message(result.score_note)
        return
    suffix = ", before the nano network joined" if result.fusion else ""
    if result.method == "distilled":
        print_message(f"On {result.scored_images:,} images that neither model had been trained on:")
    elif result.validation_images:
        print_message(f"On {result.scored_images:,} validation images{suffix}:")
    elif result.tuned_backbone:
        print_message(f"On {result.scored_images:,} held-out images{suffix}:")
    else:
        print_message(f"By cross-validation over {result.scored_images:,} images{suffix}:")
    _print_score_rows(_get_score_rows(result))
    if result.fusion is not None:
        _print_fusion(result, result.fusion)
    if result.held_out is not None:
        _print_class_scores(result.held_out)
        _print_label_issues(result.held_out)
        _write_report(result.held_out, result.directory)


def _print_class_scores(held_out: "HeldOutEvaluation") -> None:
    from cascade_hqp.report.page import format_percent

    rows = [
        [name, f"{scores['objects']:,}", format_percent(scores["ap"]), format_percent(scores["ap50"])]
        for name, scores in held_out.evaluation.scores["per_class"].items()
    ]
    print_message()
    print_table(["Class", "Scored objects", "AP", "AP50"], rows)
    print_message()


def _print_label_issues(held_out: "HeldOutEvaluation") -> None:
    from cascade_hqp.data.problems import format_truncated_list

    if held_out.label_issues:
        print_message("These held-out images may be mislabelled. Correct any errors, and train again:")
        for image in held_out.label_issues:
            print_message(f"  {image.file_name}: {_format_label_issues(image)}")
    elif len(held_out.unchecked_classes) < len(held_out.evaluation.scores["per_class"]):
        print_message("No held-out image has a label that the model confidently disputes.")
    if held_out.unchecked_classes:
        names = format_truncated_list(held_out.unchecked_classes, limit=10)
        print_message(
            f"Label more images of these classes, which are recognized too seldom to check: {names}."
        )


def _format_label_issues(image: "ImageLabelIssues") -> str:
    parts = [f"{count} '{name}' without a box" for name, count in image.missing.most_common()]
    parts += [
        f"{count} labelled '{labelled}' but detected as '{detected}'"
        for (labelled, detected), count in image.swapped.most_common()
    ]
    return "; ".join(parts)


def _write_report(held_out: "HeldOutEvaluation", directory: Path) -> None:
    from cascade_hqp.report.evaluation_page import write_evaluation_report

    path = directory / REPORT_NAME
    write_evaluation_report(held_out.evaluation, path, title=f"{directory.name} on held-out images")
    print_message(f"Saved {path}, which shows the held-out images with the most errors.")


def _print_score_rows(rows: Sequence[ScoreRow]) -> None:
    for title, scores, seconds in rows:
        if scores:
            speed = f", {1000 * seconds:,.0f} ms an image" if seconds else ""
            print_message(f"  {title + ':':15}AP50 {scores['ap50']:.1%}, AP {scores['ap']:.1%}{speed}")


def _print_fusion(result: "TrainingResult", fusion: "FusionSummary") -> None:
    if fusion.scored_images:
        print_message(f"On the {fusion.scored_images:,} of them that the nano network was not trained on:")
        rows = _get_sam_rows(result, fusion.scores, fusion.scores_without_sam, uses_sam=fusion.uses_sam)
        _print_score_rows([("Without it", fusion.kernel_scores, None), *rows])
    if not fusion.uses_sam:
        print_message("SAM adds nothing to this model, so the checkpoint does not run it.")


def _get_score_rows(result: "TrainingResult") -> list[ScoreRow]:
    if result.teacher_scores:
        return [
            ("Nano model", result.scores, result.scores["seconds"]),
            ("Its teacher", result.teacher_scores, result.teacher_scores["seconds"]),
        ]
    if result.fusion is not None:
        return [("With SAM", result.scores, None), ("Without SAM", result.scores_without_sam, None)]
    return _get_sam_rows(result, result.scores, result.scores_without_sam, uses_sam=True)


def _get_sam_rows(
    result: "TrainingResult", scores: Scores, scores_without_sam: Scores, *, uses_sam: bool
) -> list[ScoreRow]:
    seconds = seconds_without_sam = result.seconds.get("without_sam")
    if uses_sam:
        seconds = seconds + result.seconds["sam"] if seconds and "sam" in result.seconds else None
    return [("As saved", scores, seconds), ("With --no-sam", scores_without_sam, seconds_without_sam)]
