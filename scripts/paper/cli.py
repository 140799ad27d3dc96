"""Rerun a table of the Cascade HQP-DETR paper, and print the paper's figures beside ours.

The defaults are the paper's settings, which need a GPU and generate FluxVOC or FluxCOCO first: start with
--dry-run. Repeat a command to resume it. Tables with the same --out share their runs.

  python -m scripts.paper 4 --dry-run
  python -m scripts.paper 6 --small --voc2007 VOCdevkit/VOC2007
  python -m scripts.paper 5 --train VOCdevkit/VOC2007
  accelerate launch --num_processes 4 -m scripts.paper 4
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scripts.paper.dry_run import format_dry_run
from scripts.paper.plan import Plan, resolve_table
from scripts.paper.schema import Table
from scripts.paper.settings import BACKBONES, LEARNING_SETTINGS, PAPER_SETTINGS, SMALL_SETTINGS, Settings
from scripts.paper.sources import (
    FLUX_COCO,
    FLUX_VOC,
    VOC2007_TEST,
    VOC2007_TRAIN,
    VOC2007_TRAINVAL,
    VOC2012_TRAINVAL,
    Source,
)
from scripts.paper.tables import TABLES


def main(command_line: Sequence[str] | None = None) -> None:
    parser = _create_parser()
    args = parser.parse_args(command_line)
    try:
        plan = _create_plan(args)
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    if args.dry_run:
        print(format_dry_run(plan))
        return

    from cascade_hqp import InputError
    from scripts.paper.report import run_and_report

    try:
        run_and_report(plan)
    except InputError as error:
        parser.exit(1, f"Error: {error}\n")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.paper",
        description=__doc__,
        epilog="tables:\n" + "\n".join(f"  {name:<10}{table.title}" for name, table in TABLES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("table", choices=TABLES, metavar="TABLE", help="one of the tables below")
    parser.add_argument("--dry-run", action="store_true", help="list the steps and their costs, and stop")
    parser.add_argument("--small", action="store_true", help="a scale for a CPU, with VOC 2007 for FluxVOC")
    parser.add_argument("--rows", nargs="+", metavar="TEXT", help="only the rows whose name contains a TEXT")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="default: 0")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"), help="default: %(default)s")

    data = parser.add_argument_group("data, as directories or Hub datasets")
    data.add_argument("--voc2007", default=VOC2007_TRAIN.location, help="default: %(default)s")
    data.add_argument("--voc2012", default=VOC2012_TRAINVAL.location, help="default: %(default)s")
    data.add_argument("--train", help="use its train split in place of the table's training data")
    data.add_argument("--test", help="use its test split, or else its validation split, for scoring")

    overrides = parser.add_argument_group("changes to the settings")
    overrides.add_argument("--preset", choices=BACKBONES)
    overrides.add_argument("--backbone")
    overrides.add_argument("--model", type=_parse_json_object, help="fields of CascadeHqpConfig, as JSON")
    overrides.add_argument("--proposals", help="a proposal preset")
    overrides.add_argument("--sam-model")
    overrides.add_argument("--learning-rate", type=float)
    for name in ("epochs", "batch-size", "image-size", "max-proposals", "limit", "test-limit"):
        overrides.add_argument(f"--{name}", type=_parse_positive_integer, metavar="N")
    return parser


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"expected a JSON object, got {text!r}") from error


def _create_plan(args: argparse.Namespace) -> Plan:
    settings = _create_settings(args)
    table = _select_rows(TABLES[args.table], args.rows)
    table = resolve_table(table, settings, _create_replacements(args, table))
    is_small = args.small or args.table == "learning"
    return Plan(args.table, table, settings, list(dict.fromkeys(args.seeds)), args.out, is_small)


def _create_settings(args: argparse.Namespace) -> Settings:
    defaults = SMALL_SETTINGS if args.small else PAPER_SETTINGS
    if args.table == "learning":
        defaults = LEARNING_SETTINGS
    if args.table == "fig6":  # Its figures are the validation scores.
        defaults = replace(defaults, validation_limit=None)
    options = {name: getattr(args, name, None) for name in vars(defaults)}
    options["model"] = {**defaults.model, **(args.model or {})}
    return replace(defaults, **{name: value for name, value in options.items() if value is not None})


def _select_rows(table: Table, texts: Sequence[str] | None) -> Table:
    if texts is None:
        return table
    runnable_rows = [row for row in table.rows if row.run is not None]
    selected_names = set()
    for text in texts:
        names = [row.name for row in runnable_rows if text.casefold() in row.name.casefold()]
        if not names:
            choices = "; ".join(row.name for row in runnable_rows)
            raise argparse.ArgumentTypeError(
                f"--rows {text!r} matches no row that can run. Those are: {choices}"
            )
        selected_names.update(names)
    return replace(table, rows=[row for row in table.rows if row.name in selected_names])


def _create_replacements(args: argparse.Namespace, table: Table) -> dict[Source, Source]:
    """Map the paper's datasets to those that the options name."""
    replacements = {
        source: replace(source, location=args.voc2007)
        for source in (VOC2007_TRAIN, VOC2007_TRAINVAL, VOC2007_TEST)
    }
    replacements[VOC2012_TRAINVAL] = replace(VOC2012_TRAINVAL, location=args.voc2012)
    if args.train:
        replacements[table.train] = Source(args.train, args.train, table.train.image_count)
    elif args.small and table.train == FLUX_COCO:
        raise argparse.ArgumentTypeError("--small does not generate FluxCOCO. Name a dataset with --train.")
    elif args.small and table.train in (FLUX_VOC, VOC2012_TRAINVAL):
        replacements[table.train] = replacements[VOC2007_TRAIN]
    if args.test and table.test is not None:
        replacements[table.test] = Source(args.test, args.test, table.test.image_count, splits=None)
    return replacements
