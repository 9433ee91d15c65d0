"""What a study hands back, and how that gets into the page."""

import re
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Exhibit:
    tables: str  # Markdown
    figure: Figure

    def write(self, name: str, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "table.md").write_text(self.tables + "\n", encoding="utf-8")
        self.figure.savefig(folder / f"study-{name}.png")

    def publish(self, name: str, page: Path) -> None:
        """Replaces what lies between the page's marks for this study, and its picture in `figures` beside the page."""
        start, end = f"<!-- {name}: start -->", f"<!-- {name}: end -->"
        text, found = re.subn(
            f"{start}.*?{end}",
            lambda _: f"{start}\n\n{self.tables}\n\n{end}",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        if not found:
            raise SystemExit(f"{page} has no place for the table. Add the lines {start} and {end}.")
        page.write_text(text, encoding="utf-8")
        (page.parent / "figures").mkdir(exist_ok=True)
        self.figure.savefig(page.parent / "figures" / f"study-{name}.png")
