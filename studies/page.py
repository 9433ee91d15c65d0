"""What a study shows, and how that gets into the page."""

import re
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Exhibit:
    text: str  # Markdown
    figure: Figure | None = None

    def publish(self, name: str, page: Path) -> None:
        """Replaces what lies between the page's marks for this study, and its picture in `figures` beside the page."""
        start, end = f"<!-- {name}: start -->", f"<!-- {name}: end -->"
        before = page.read_text(encoding="utf-8")
        text, found = re.subn(f"{start}.*?{end}", lambda _: f"{start}\n\n{self.text}\n\n{end}", before, flags=re.DOTALL)
        if not found:
            raise SystemExit(f"{page} has no place for the table. Add the lines {start} and {end}.")
        page.write_text(text, encoding="utf-8")
        if self.figure:
            (page.parent / "figures").mkdir(exist_ok=True)
            self.figure.savefig(page.parent / "figures" / f"study-{name}.png")
