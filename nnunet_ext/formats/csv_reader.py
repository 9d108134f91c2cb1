"""Reading a user's CSV file as spreadsheets save it."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.utils.errors import UserError

MAX_CSV_BYTES = 16 * 2**20
_MAX_HEADER_LINE = 20


@dataclass(frozen=True)
class CsvRow:
    """A row's cells in the requested columns. ``location`` names the file and line, for messages."""

    location: str
    cells: dict[str, str]

    def parse_number(self, column: str) -> float:
        """Return the cell as a finite number, written with a decimal point or a decimal comma."""
        try:
            value = float(self.cells[column].replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"{self.location}: {column} is {self.cells[column]!r}. Expected a number such as -12.5.")
        return value


def read_csv(path: Path, columns: Sequence[str]) -> list[CsvRow]:
    """Return the rows of a UTF-8 table separated by commas, semicolons or tabs, each with a value in all ``columns``.

    Titles above the header, empty rows, other columns, and the case, spaces and order of the header do not matter.
    """
    if path.stat().st_size > MAX_CSV_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_CSV_BYTES >> 20} MiB. Is it the right file?")
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        start, delimiter, header = _find_header(path, lines, columns)
        reader = csv.reader((f"{line}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True)
        rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f'{path} is not a readable table: {error}. Save it as "CSV UTF-8".') from error

    csv_rows, positions = [], {column: header.index(_normalize_header(column)) for column in columns}
    for line_number, row in rows:
        if not any(row) or [_normalize_header(cell) for cell in row] == header:
            continue
        location = f"{path}, line {line_number}"
        if any(row[len(header) :]):
            raise UserError(f"{location} has more cells than the header. Put quotes around a value with {delimiter!r}.")
        cells = {column: row[index] if index < len(row) else "" for column, index in positions.items()}
        if empty := [column for column, cell in cells.items() if not cell]:
            raise UserError(f"{location} has no value for {empty[0]}. Fill it in, or delete the line.")
        csv_rows.append(CsvRow(location, cells))
    return csv_rows


def _find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the number of lines up to and including the header, the delimiter, and the header's keys."""
    for line_number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        for delimiter in ",;\t":
            header = [
                _normalize_header(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
            if all(_normalize_header(column) in header for column in columns):
                if duplicates := [column for column in columns if header.count(_normalize_header(column)) > 1]:
                    raise UserError(f"{path} has two columns called {duplicates[0]}. Delete or rename one.")
                return line_number, delimiter, header
    raise UserError(f'{path} has no header with the columns {",".join(columns)}. Add it, and save as "CSV UTF-8".')


def _normalize_header(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
