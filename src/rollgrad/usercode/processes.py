"""Keeps the processes that the user's code starts from outliving the trainer, or from taking its place."""

import os
import platform
import secrets
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, NoReturn

from rollgrad.usercode import reaper

# The reaper is no child of the trainer, so that whatever ends the trainer's process tree leaves it to do its work.
_DETACH = "import subprocess, sys; subprocess.Popen(sys.argv[1:], start_new_session=True)"

# Called when the user's code has run, with whether a process of its own ended meanwhile. It may raise.
after_user_code: ContextVar[Callable[[bool], None]] = ContextVar("after_user_code", default=lambda _: None)


class Reaper:
    """This process's line to the script in reaper.py."""

    def __init__(self) -> None:
        self._mark = f"{secrets.token_hex(8)}/"
        read_end, self._pipe = os.pipe()
        script = [sys.executable, "-P", reaper.__file__, self._mark]
        quiet = subprocess.DEVNULL
        subprocess.call([sys.executable, "-IS", "-c", _DETACH, *script], stdin=read_end, stdout=quiet, stderr=quiet)
        os.close(read_end)

    def new_mark(self) -> str:
        """A value for `reaper.MARK_VARIABLE`, which the processes started under it inherit."""
        return f"{self._mark}{secrets.token_hex(8)}"

    def watch(self, process_id: int) -> None:
        with suppress(BrokenPipeError):  # someone has killed the reaper, which is no reason to end a run
            os.write(self._pipe, b"%d\n" % process_id)

    def close(self) -> None:
        os.close(self._pipe)


@cache
def get_reaper() -> Reaper:
    return Reaper()


def _forget_reaper() -> None:
    """A fork must not hold the pipe open, or the reaper would wait for it too."""
    if get_reaper.cache_info().currsize:
        if os.environ.get(reaper.MARK_VARIABLE):  # a fork by the user's code, whose mark only an exec would show
            get_reaper().watch(os.getpid())
        get_reaper().close()
        get_reaper.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_reaper)


@contextmanager
def owning_subprocesses() -> Iterator[None]:
    """The programs that are started inside end with this process."""
    platform.platform()  # HTTP clients ask for it, and the first call runs `uname`, which would count as the user's
    # Emptied afterwards and not removed, as a change to the list of variables can crash a thread that reads one.
    os.environ[reaper.MARK_VARIABLE] = get_reaper().new_mark()
    before = _usage_of_ended_children()
    try:
        yield
    finally:
        os.environ[reaper.MARK_VARIABLE] = ""
        after_user_code.get()(_usage_of_ended_children() != before)


def _usage_of_ended_children() -> object:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN)


def without_forks(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls the function. If it forks and the child comes out of it too, the child exits, as at a script's end."""
    process = os.getpid()
    try:
        result = function(*arguments, **keywords)
    except BaseException as error:
        if os.getpid() != process:
            _exit(error)
        raise
    if os.getpid() != process:
        _exit(None)
    return result


def _exit(error: BaseException | None) -> NoReturn:
    status = 0
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
    elif error is not None and not isinstance(error, StopIteration):  # which is how a coroutine returns
        os.write(2, "".join(traceback.format_exception(error)).encode(errors="replace"))
        status = 1
    os._exit(status)
