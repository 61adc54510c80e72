"""Rewrite expected/ from the cases in golden_cases.py: `python tests/golden/record.py`.

Run it only for an intended change of output, and review the diff.
"""

import argparse
import json
import tempfile
from pathlib import Path

import golden_cases as cases
import numpy as np
from detector_fixtures import add_missing_fixtures
from golden_support import EXPECTED_DIRECTORY, create_workspace, extract_study


def format_json(value, indent=""):
    """Format `value` with one line for each container of scalars, such as a table row."""
    if not isinstance(value, dict | list):
        return json.dumps(value)
    items = value.items() if isinstance(value, dict) else [(None, item) for item in value]
    if not any(isinstance(item, dict | list) for key, item in items if key != "settings"):
        return json.dumps(value)
    lines = [
        f"{indent} {'' if key is None else json.dumps(key) + ': '}{format_json(item, indent + ' ')}"
        for key, item in items
    ]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n" + ",\n".join(lines) + f"\n{indent}{closing}"


def record_json(workspace, name, case_names, compute_output):
    outputs = {case_name: compute_output(workspace, case_name) for case_name in case_names}
    (EXPECTED_DIRECTORY / f"{name}.json").write_text(format_json(outputs) + "\n", "utf-8")


def record_arrays(workspace, name, case_names, compute_output):
    arrays = {
        f"{case_name}/{key}": array.astype(np.float32)
        for case_name in case_names
        for key, array in compute_output(workspace, case_name).items()
    }
    np.savez_compressed(EXPECTED_DIRECTORY / f"{name}.npz", **arrays)


def record_outputs(workspace):
    create_workspace(workspace)
    record_arrays(workspace, "scores", cases.SCORE_CASES, cases.compute_row_scores)
    record_json(workspace, "score", cases.SCORE_COMMANDS, cases.compute_score_json)
    record_json(workspace, "predict", cases.PREDICT_COMMANDS, cases.compute_predict_json)
    record_json(workspace, "inspect", cases.INSPECT_COMMANDS, cases.compute_inspect_json)
    record_arrays(workspace, "extract", cases.TRAINING_RUNS, cases.compute_extracted_arrays)
    for name in cases.STUDY_COMMANDS:
        extract_study(workspace, name)
    record_json(workspace, "studies", cases.STUDY_COMMANDS, cases.compute_study_json)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fixtures",
        action="store_true",
        help="also regenerate inputs/, weights/ and studies/, and so replace the released code's files",
    )
    if parser.parse_args().fixtures:
        from golden_fixtures import create_fixtures

        with tempfile.TemporaryDirectory() as directory:
            create_fixtures(Path(directory))
    with tempfile.TemporaryDirectory() as directory:
        record_outputs(Path(directory))
    add_missing_fixtures()


if __name__ == "__main__":
    main()
