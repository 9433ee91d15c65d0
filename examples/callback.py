"""A callback that ends a run once its policy has stopped exploring.

rollgrad train quickstart callbacks=examples/callback.py:stop_on_collapse
"""

from typing import Any


def stop_on_collapse(metrics: dict[str, Any], floor: float = 0.05, **_: Any) -> bool:
    return bool(metrics["entropy"] < floor)
