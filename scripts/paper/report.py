"""Runs a plan, and prints its table with the paper's figures beside ours."""

import statistics
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from cascade_hqp.core.devices import get_process_state
from cascade_hqp.io.atomic import write_file
from scripts.paper.data import PlanData
from scripts.paper.markdown import format_markdown_list, format_markdown_table
from scripts.paper.plan import Plan
from scripts.paper.runner import Runner, Scores, count_objects
from scripts.paper.schema import Column, Row, Run, Table
from scripts.paper.tables import MAP50

_MISSING = "-"
# The runners of one run, one for each seed.
type SeededRunners = tuple[Run, Sequence[Runner]]


def run_and_report(plan: Plan) -> None:
    """Print the table, and write it to the output directory with a list of the runs that it is from."""
    data = PlanData(plan)
    runners = [(run, [Runner(plan, data, run, seed) for seed in plan.seeds]) for run in plan.training_runs]
    scores_by_row = {row.name: _measure_row(row, data, runners) for row in plan.runnable_rows}
    notes = _list_notes(plan, data)
    notes += [f"Run: {runner.directory}" for _, seeded_runners in runners for runner in seeded_runners]
    is_main_process = get_process_state().is_main_process
    if plan.table_name == "fig6":
        figure = _plot_convergence(runners)
        figure_path = plan.output_directory / "fig6.png"
        notes.append(f"Plot: {figure_path}")
        if is_main_process:
            figure.savefig(figure_path, dpi=120)
    if is_main_process:
        sections = (
            f"# {plan.table.title}",
            format_results(plan.table, scores_by_row),
            format_markdown_list(notes),
        )
        report = "\n\n".join(sections)
        print(report)
        write_file(plan.output_directory / f"table-{plan.table_name}.md", report + "\n")


def format_results(table: Table, scores_by_row: Mapping[str, Sequence[Scores]]) -> str:
    """Return the table in Markdown. `scores_by_row` has each seed's scores, by the name of the row."""
    columns = [["", *(row.name for row in table.rows)]]
    for index, column in enumerate(table.columns):
        paper_figures = [row.paper_figures[index] for row in table.rows]
        if any(figure is not None for figure in paper_figures):
            cells = [_format_figure(figure, column) for figure in paper_figures]
            columns.append([f"{column.title}, paper", *cells])
        if column.metric is not None:
            cells = [_format_scores(scores_by_row.get(row.name), column) for row in table.rows]
            columns.append([f"{column.title}, ours", *cells])
    header, *rows = zip(*columns, strict=True)
    return format_markdown_table(header, rows)


def _measure_row(row: Row, data: PlanData, runners: Sequence[SeededRunners]) -> list[Scores]:
    assert row.run is not None
    if row.measurement == "object_counts":
        seed_scores = [count_objects(data.get_train(row.run, seed=0, with_proposals=False))]
    else:
        row_runners = next(seeded_runners for run, seeded_runners in runners if run == row.run)
        seed_scores = [runner.get_scores(row.measurement) for runner in row_runners]
    if row.class_name is None:
        return seed_scores
    return [scores["per_class"].get(row.class_name, {}) for scores in seed_scores]


def _format_figure(figure: float | None, column: Column) -> str:
    return _MISSING if figure is None else f"{figure:.{column.decimals}f}"


def _format_scores(seed_scores: Sequence[Scores] | None, column: Column) -> str:
    if seed_scores is None:
        return "not run"
    assert column.metric is not None
    if any(scores.get(column.metric) is None for scores in seed_scores):
        return _MISSING
    figures = [column.factor * scores[column.metric] for scores in seed_scores]
    mean = _format_figure(statistics.mean(figures), column)
    if len(figures) == 1:
        return mean
    return f"{mean} ({', '.join(_format_figure(figure, column) for figure in figures)})"


def _list_notes(plan: Plan, data: PlanData) -> list[str]:
    notes = [plan.describe_deviations(), *data.descriptions, *plan.table.notes]
    notes += [
        f"{source.name} is generated from our recipe and model-labelled. It is not the authors' dataset."
        for source in plan.sources
        if source.recipe is not None
    ]
    if MAP50 in plan.table.columns:
        notes.append("Our mAP50 is VOC07's 11-point metric.")
    if len(plan.seeds) > 1:
        notes.append(f"Ours are means over the seeds {list(plan.seeds)}, followed by each seed's figure.")
    return notes


def _plot_convergence(runners: Sequence[SeededRunners]) -> Figure:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Epoch", ylabel="VOC07 mAP50, ours")
    for run_index, (run, seeded_runners) in enumerate(runners):
        for seed_index, runner in enumerate(seeded_runners):
            history = runner.get_validation_history()
            epochs = [entry["epoch"] for entry in history]
            figures = [MAP50.factor * entry["voc07_map50"] for entry in history]
            label = run.label if seed_index == 0 else None
            axes.plot(epochs, figures, color=f"C{run_index}", marker=".", label=label)
    axes.legend(frameon=False)
    return figure
