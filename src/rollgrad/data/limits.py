"""The largest input that is read. All are guesses, set well above real prompt sets; docs/data.md states them."""

MAX_ROW = 64 * 2**20  # characters of a line or cell, and bytes of a stored row
MAX_DEPTH = 64  # lists and objects within each other, in one cell
MAX_FILE = 32 * 2**30  # bytes
MAX_JSON_FILE = 2**30  # bytes; unlike the other formats, its text is held whole
