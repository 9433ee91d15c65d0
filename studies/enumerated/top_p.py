"""Under top-p sampling, how far from the true gradient is the expected update of each view?"""

import random
from collections.abc import Iterator, Sequence
from typing import Any

from studies.enumerated import gradient_bias, models, task
from studies.page import Exhibit
from studies.tables import percent, spread, table


def measure(
    masses: Sequence[float] = (0.99, 0.95, 0.9, 0.7, 0.5), draws: int = 3, prompts: int = 8, steps: int = 1500
) -> Iterator[dict[str, Any]]:
    """A line for each top-p and each draw of `prompts`, on the model after `steps` of pre-training."""
    models.pretrain(model := models.untrained(), steps)
    for top_p in masses:
        for seed in range(draws):
            drawn = random.Random(seed).sample(task.solvable(), prompts)
            truth = gradient_bias.true_gradient(model.eval(), drawn, top_p)
            updates = {
                view: gradient_bias.expected_update(model, drawn, top_p, view) for view in ("sampled", "tempered")
            }
            yield {"top_p": top_p} | {view: gradient_bias.compare(each, truth) for view, each in updates.items()}


def exhibit(lines: Sequence[dict[str, Any]]) -> Exhibit:
    def row(top_p: float) -> list[str]:
        draws = [line for line in lines if line["top_p"] == top_p]
        return [
            str(top_p),
            f"{max(draw['sampled']['error'] for draw in draws):.0e}",
            percent([draw["tempered"]["error"] for draw in draws]),
            spread([draw["tempered"]["cosine"] for draw in draws], ".4f"),
        ]

    header = ["top-p", "`sampled`: largest error", "`tempered`: error, %", "`tempered`: cosine"]
    return Exhibit(table(header, map(row, dict.fromkeys(line["top_p"] for line in lines))))
