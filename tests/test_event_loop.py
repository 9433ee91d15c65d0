import asyncio
import signal
import threading
from contextlib import closing

import pytest

from rollgrad.event_loop import EventLoop


def test_ctrl_c_cancels_a_threaded_call_from_outside_and_leaves_the_loop_usable():
    seen = []

    async def interrupted():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        try:
            await asyncio.sleep(30)
        except BaseException as error:
            seen.append(type(error))
            raise

    async def after_a_moment():
        await asyncio.sleep(0.3)
        await interrupted()

    with closing(EventLoop(threaded=True)) as loop:
        with pytest.raises(KeyboardInterrupt):
            loop.run(after_a_moment())
        assert seen == [asyncio.CancelledError]
        assert loop.run(asyncio.sleep(0, "again")) == "again"
