"""Rows for a terminal or a spreadsheet. Callers choose some of the names in them."""

import csv
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

_BEGINS_A_FORMULA = tuple("=+-@＝＋－＠")  # noqa: RUF001


def print_table(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    lines = [list(head), *([*map(_for_a_terminal, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.ljust if isinstance(cell, str) else str.rjust for cell in (rows[0] if rows else head)]
    for line in lines:
        print(
            "  ".join(
                align(cell, width) for align, cell, width in zip(aligns, line, widths, strict=True)
            ).rstrip()
        )


def print_csv(head: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    csv.writer(sys.stdout, lineterminator="\n").writerow(head)
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([*map(_for_a_spreadsheet, row)] for row in rows)


class _Plain(Decimal):
    def __str__(self) -> str:
        return f"{self:f}"


def _for_a_terminal(cell: Any) -> str:
    if isinstance(cell, str):
        return cell if cell.isprintable() else ascii(cell)
    return f"{cell:,.6f}" if isinstance(cell, float) else f"{cell:,}"


def _for_a_spreadsheet(cell: Any) -> Any:
    if not isinstance(cell, str):
        return _Plain(str(cell))
    text = cell if cell.isprintable() else cell.encode("unicode_escape").decode()
    # In many countries a spreadsheet splits a line at its semicolons.
    return ";".join(
        f"'{each}" if each.lstrip(' "').startswith(_BEGINS_A_FORMULA) else each for each in text.split(";")
    )
