"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from openset_oracle.common.errors import InputError

Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The store to write.")]
Partition = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help="pooled splits each class 60/20/20. official keeps the test images. openood keeps the "
        "train images, and takes val from test.",
    ),
]
PartitionSeed = Annotated[int, typer.Option(help="Seeds which image goes to which split.")]
ImageGroup = Annotated[
    str | None,
    typer.Option(
        metavar="PATTERN",
        help="What stays in one split: a regular expression for the paths, a column of the labels table, or "
        "none.  [default: a class's subdirectories]",
    ),
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Where built-in data sets are, or are downloaded to.  [default: ~/.cache/openset-oracle]",
    ),
]
Device = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.  [default: an NVIDIA GPU if there is one]"),
]
KnownOfDump = Annotated[
    str | None, typer.Option(metavar="A,B,...", help="The known classes, for a dump that does not say.")
]
Threads = Annotated[int | None, typer.Option(help="Never changes a result.  [default: all cores]")]
AllowPickle = Annotated[
    bool,
    typer.Option("--allow-pickle", help="Load pickles, which can run any code. Only for files you trust."),
]
OneDetector = Annotated[
    list[str] | None,
    typer.Option(
        "--detector",
        "-d",
        metavar="NAME[:key=value,...]",
        help="One detector or oracle, a combination such as knn+vim, or auto.  [default: knn]",
    ),
]
Tune = Annotated[bool, typer.Option("--tune", help="Choose the settings of each detector on the val rows.")]
PerClass = Annotated[bool, typer.Option("--per-class", help="Hold --keep within each predicted class.")]
FitSeed = Annotated[int, typer.Option(help="Seeds the forests, and any halving of the val rows.")]
Decimal = Annotated[
    Literal["period", "comma"] | None,
    typer.Option(
        metavar="MARK", help="For a table whose numbers, such as 1,027, are ambiguous: period or comma."
    ),
]
Outliers = Annotated[
    str | None,
    typer.Option(
        metavar="DATASET[:A,B,...]",
        help="A data set or a directory of auxiliary outliers, or some of its classes.",
    ),
]
Unknown = Annotated[
    list[str] | None,
    typer.Option(metavar="IMAGES", help="Further images, all unknown. Repeat it for more."),
]
Layers = Annotated[
    str | None,
    typer.Option(
        metavar="all|A,B", help="Also keep the pooled output of every block, or of these submodules."
    ),
]
NetworkScores = Annotated[
    list[str] | None,
    typer.Option(
        "--scores",
        metavar="NAME[:key=value,...]",
        help="Also keep the scores of detectors that run the network: odin, gram or mc-dropout, as in "
        "odin:epsilon=0.002,gram.",
    ),
]
Epochs = Annotated[int | None, typer.Option(help="Short for --set epochs=N.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the recipe. Repeat it for more."),
]
Format = Annotated[
    Literal["table", "json", "csv", "markdown", "latex"],
    typer.Option(metavar="NAME", help="table, json, csv, markdown or latex."),
]
ReportImages = Annotated[
    str | None,
    typer.Option(
        "--images",
        metavar="DIRECTORY",
        help="Where the report finds the store's images, or none to omit them.  [default: beside the store, "
        "or here]",
    ),
]
ReportPath = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE.html", help="Write one page with the tables and the figures."),
]
Plots = Annotated[Path | None, typer.Option(metavar="DIR", help="Write the figures as PDF and PNG.")]


def get_single_detector(detectors: list[str] | None) -> str | None:
    """Return the only one of `detectors`, or None."""
    if detectors and len(detectors) > 1:
        raise InputError("this takes one detector. Give -d once: knn+vim is a combination, and auto chooses.")
    return detectors[0] if detectors else None


def parse_assignments(option: str, texts: list[str] | None) -> dict[str, str]:
    """Parse the `NAME=VALUE` `texts` of the repeated `option` into a dictionary."""
    assignments: dict[str, str] = {}
    for text in texts or []:
        name, separator, value = text.partition("=")
        if not (name and separator and value):
            raise InputError(
                f"{option} takes {'KEY' if option in ('--set', '--sbatch') else 'NAME'}=VALUE, not '{text}'."
            )
        if name in assignments:
            raise InputError(f"{option} has {name} twice.")
        assignments[name] = value
    return assignments
