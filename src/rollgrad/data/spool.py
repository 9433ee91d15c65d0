"""A list that does not grow in memory."""

import pickle
import tempfile
import threading
import weakref
from array import array
from typing import Any

from rollgrad.data.limits import MAX_ROW
from rollgrad.data.prompt_format import RowError

IN_MEMORY = 32 * 2**20  # bytes


class Spool:
    """Values kept in an unnamed temporary file, at 8 bytes of memory each. It reads only what it wrote itself."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115 (closed with this object)
        self._offsets = array("q", [0])
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, value: Any) -> None:
        """Add a value. All must be added before the first is read."""
        packed = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if len(packed) > MAX_ROW:
            raise RowError(f"it takes {len(packed):,} bytes, and the limit is {MAX_ROW:,}. Shorten or remove it.")
        try:
            self._file.write(packed)
        except OSError as error:
            raise RowError(f"cannot keep it in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from None
        self._offsets.append(self._offsets[-1] + len(packed))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        start, end = self._offsets[index], self._offsets[index + 1]
        with self._lock:
            self._file.seek(start)
            return pickle.loads(self._file.read(end - start))
