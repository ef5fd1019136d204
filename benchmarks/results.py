"""The JSON files from which the docs' tables are written."""

import json
from pathlib import Path
from typing import Any


def merge_row(file: Path, name: str, row: dict[str, Any]) -> None:
    rows = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(rows | {name: row}, indent=1) + "\n")
