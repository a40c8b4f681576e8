"""A folder of results, which several commands may add to."""

import json

from benchmarks.harness.report import markdown


class Results:
    """`settings` are what must be the same for figures to stand in one table."""

    def __init__(self, folder, settings):
        self.folder, self.settings, self.rows = folder, settings, []
        if (path := folder / "results.json").exists():
            saved = json.loads(path.read_text())
            if saved.get("settings") != settings:
                raise ValueError(f"{path} has results for other settings: choose another folder")
            self.rows = saved["rows"]
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, workload, rows):
        """A row that was run again loses its older figures, even if it failed this time."""
        tried = {(workload.name, row.name) for row in workload.rows}
        merged = {(row["workload"], row["row"]): row for row in self.rows}
        fresh = {(row["workload"], row["row"]): row for row in rows}
        self.rows = [
            row for key, row in (merged | fresh).items() if key in fresh or key not in tried
        ]
        report = {"settings": self.settings, "rows": self.rows}
        (self.folder / "results.json").write_text(json.dumps(report, indent=1))
        (self.folder / "tables.md").write_text(markdown(self.rows), encoding="utf-8")
