"""The parts of the docs that follow from the code. `make docs` rewrites them, and a test finds stale ones."""

import inspect
import re
import typing
from pathlib import Path

import typer

from openset_oracle.cli.app import app
from openset_oracle.detectors.combination import COMBINATION, COMBINATION_NAME
from openset_oracle.detectors.method import FittedMethod
from openset_oracle.detectors.registry import GROUPS, METHODS
from openset_oracle.detectors.serialization import list_fields
from openset_oracle.training.config import ADJUSTMENTS, RECIPES, SETTINGS
from openset_oracle.training.objectives import OBJECTIVES

DOCS = Path(__file__).parents[2] / "docs"


def format_table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def format_assignments(values):
    return ", ".join(f"`{key}={value}`" for key, value in values.items())


def make_option_row(option):
    value = "" if getattr(option, "is_flag", False) else option.metavar or "N"
    names = [name for name in [*option.opts, *option.secondary_opts] if name.startswith("-")]
    description, _, default = option.help.removesuffix("]").partition("  [default: ")
    if option.required:
        default = "required"
    elif option.default is not None and value:
        default = f"`{option.default}`"
    return [f"`{' '.join(filter(None, [', '.join(names), value]))}`", description, default]


def generate_commands():
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        text, _, examples = inspect.getdoc(command.callback).partition("\b")
        lines = "\n".join(line.strip() for line in examples.splitlines()[2:])
        options = format_table(["Option", "Meaning", "Default"], map(make_option_row, command.params))
        sections += [f"## oracle {name}", text.strip(), lines and f"```sh\n{lines}\n```", options]
    return "\n\n".join(filter(None, sections))


def generate_methods():
    rows = [
        [
            f"`{name}`",
            method.summary,
            ", ".join(f"`{assignment}`" for assignment in method.format_defaults()),
            ", ".join(method.requires),
            method.source,
        ]
        for name, method in METHODS.items()
    ]
    return format_table(["Name", "Score", "Settings", "Requires", "Source"], rows)


def generate_grids():
    rows = [
        [f"`{name}`", ", ".join(f"`{text}`" for text in method.format_grid())]
        for name, method in METHODS.items()
        if method.grid
    ]
    return format_table(["Detector", "Grid"], rows)


def format_state_keys(annotation):
    annotation = (typing.get_args(annotation) or [annotation])[0]
    fields = {} if annotation is FittedMethod else list_fields(annotation)
    keys = {name: format_state_keys(value) for name, value in fields.items()}
    return ", ".join(f"`{name}` ({children})" if children else f"`{name}`" for name, children in keys.items())


def generate_states():
    names_by_keys = {}
    for name, method in (METHODS | {COMBINATION_NAME: COMBINATION}).items():
        if hasattr(method, "score") and method.state_type:
            names_by_keys.setdefault(format_state_keys(method.state_type), []).append(f"`{name}`")
    return format_table(
        ["Method", "Keys"], [[", ".join(names), keys] for keys, names in names_by_keys.items()]
    )


def generate_groups():
    members = {group: ", ".join(f"`{name}`" for name in names) for group, names in GROUPS.items()}
    members["all"] = "Every method"
    return format_table(["Group", "Methods"], [[f"`{name}`", text] for name, text in members.items()])


def generate_objectives():
    return format_table(
        ["Objective", "Loss"], [[f"`{name}`", objective.summary] for name, objective in OBJECTIVES.items()]
    )


def generate_settings():
    rows = []
    for name, setting in SETTINGS.items():
        choices = ", ".join(
            f"`{choice}`" for choice in typing.get_args(setting.type) if isinstance(choice, str)
        )
        values = [str(recipe.as_dict()[name]).lower() for recipe in RECIPES.values()]
        rows.append(
            [f"`{name}`", *values, setting.metadata["description"] + (choices and f" One of {choices}.")]
        )
    return format_table(["Setting", *(f"`{name}`" for name in RECIPES), "Meaning"], rows)


def generate_adjustments():
    rows = [
        [*(f"`{part}`" if part else "any" for part in conditions), format_assignments(changes)]
        for *conditions, changes in ADJUSTMENTS
    ]
    return format_table(["Recipe", "Objective", "Data set", "Changes"], rows)


def regenerate_page(page):
    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(
        pattern,
        lambda match: f"{match[1]}{globals()['generate_' + match[2]]()}\n{match[3]}",
        page.read_text("utf-8"),
        flags=re.S,
    )


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerate_page(page), "utf-8")
