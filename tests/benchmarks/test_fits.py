from pathlib import Path

from benchmarks import fits


def test_the_docs_tables_of_what_fits_are_todays_estimates():
    page = (Path(__file__).parents[2] / "docs" / "memory.md").read_text()
    tables = list(fits.tables())
    assert len(tables) == page.count("(estimated) |")
    for table in tables:
        assert table in page, f"Put the output of `python -m benchmarks.fits` into the page:\n{table}"
