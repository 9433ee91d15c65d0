"""What each study runs: one `rollgrad sweep` of the recipe, whose first arm is the baseline."""

from dataclasses import dataclass
from pathlib import Path

RECIPE = "word_sentences"
OUT = Path("runs/studies")
BASE = "HuggingFaceTB/SmolLM2-135M"

# All runs start from one model, which is evaluated once. A run takes minutes, so none needs a checkpoint.
_COMMON = ("eval.on_start=false", "checkpoint.every=null")
# These studies are about pass@1, which needs fewer samples.
_TOP_P = ("sampling.top_p=0.9", "eval.samples=16", "eval.k=[1,16]")
_CORRECTIONS = {
    "no correction": "null",
    "truncate": "{mode: truncate, high: 2}",
    "mask": "{mode: mask, low: 0.5, high: 2}",
}


@dataclass(frozen=True)
class Study:
    folder: str  # studies that share one also share their baseline's runs
    key: str
    arms: dict[str, str]  # by its label, each value of `key`
    seeds: int = 3
    fixed: tuple[str, ...] = ()
    source: str = RECIPE

    def overrides(self, out: Path) -> list[str]:
        swept = f"{self.key}={','.join(self.arms.values())}", f"seed={','.join(map(str, range(self.seeds)))}"
        return [*swept, *self.fixed, *_COMMON, f"out={(out / self.folder).as_posix()}"]


def _kl(penalised: str, target: float, coef: float = 0.2) -> str:
    """The KL to the other model is only logged."""
    models = {"start": "model: initial", "base": f"model: {BASE}"}
    models[penalised] += f", estimator: exact, target: {target}, coef: {coef}, horizon: 64"
    return "{anchors: {" + ", ".join(f"{name}: {{{keys}}}" for name, keys in models.items()) + "}}"


STUDIES = {
    "simko": Study(
        "diversity",
        "objective",
        {
            "GRPO": "{}",
            "SimKO, the paper's": "{simko: {}}",
            "SimKO, stronger": "{simko: {alpha: 0.3, top1_penalty: 1.5}}",
            "entropy bonus 0.03": "{entropy_bonus: 0.03}",
            "entropy bonus 0.003": "{entropy_bonus: 0.003}",  # added once 0.03 had proved too strong
        },
        seeds=5,
    ),
    "kl": Study(
        "diversity",
        "objective",
        {
            "GRPO": "{}",
            "start, 0.4": _kl("start", 0.4),
            "base, 0.4": _kl("base", 0.4),
            "base, 1.6": _kl("base", 1.6),  # the start is 1.2 from the base already, so this too allows 0.4 more
            "base, 1.6, from 0.01": _kl("base", 1.6, coef=0.01),  # added once 0.2 had proved too strong
        },
    ),
    "stale": Study("stale", "objective.correction", _CORRECTIONS, fixed=("rollout.max_staleness=4", *_TOP_P)),
    "view": Study("top-p", "objective.views.loss", {"`sampled`": "sampled", "`tempered`": "tempered"}, fixed=_TOP_P),
    "reuse": Study("top-p", "update.minibatches", {"one update": "1", "4 mini-batches": "4"}, fixed=_TOP_P),
}
