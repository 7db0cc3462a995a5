"""`druthers inspect`: what is in a set of preference pairs, and what to do about it."""

import os
from pathlib import Path

from druthers.datasets.analysis import analyse, count_labels
from druthers.datasets.findings import faulty_pairs, findings
from druthers.datasets.pair_file import read_pair_file
from druthers.datasets.results import Inspection
from druthers.files import OutputFile, PathLike
from druthers.keys import numbered
from druthers.readers.source import Rows, Source, data_files
from druthers.report.pages import inspection_page


def inspect(path: Source, *, out: PathLike = "inspection.html") -> Inspection:
    """Analyse a built folder or preference files, and write the report to `out`."""
    rows = Rows(path, _pair_files)
    output = OutputFile(out, rows.files)
    file = read_pair_file(rows)
    pairs, labels = file.located.samples, file.labels.labels()
    analysis, faults = analyse(file.columns(), labels, labels), faulty_pairs(file)
    result = Inspection(
        rows.name,
        os.fspath(out),
        count_labels(pairs["split"], labels),
        len(numbered(pairs["prompt"]).first),
        analysis,
        {name: int(failing.sum()) for name, failing in faults.items()},
        findings(file, faults, analysis),
    )
    with output.staged() as scratch:
        scratch.write_text(inspection_page(result, file.columns(), labels), encoding="utf-8")
    return result


def _pair_files(folder: Path) -> list[Path]:
    """A built folder's other datasets are not pairs."""
    files = data_files(folder)
    return [path for path in files if path.stem == "dpo"] or files
