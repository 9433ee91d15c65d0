"""Where the studies keep their outputs, and how large they are. Nothing that is finished is done again."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from studies import models


@dataclass(frozen=True)
class Lab:
    out: Path
    seeds: int = 3
    size: float = 1.0  # scales every count of steps, for a trial at a toy size

    def scaled(self, count: int) -> int:
        return max(round(count * self.size), 1)

    def base(self) -> Any:
        """A fresh copy of the pre-trained model."""
        return self._model("base", models.untrained, models.pretrain, self.scaled(1500))

    def tuned(self) -> Any:
        """A fresh copy of the base after fine-tuning."""
        return self._model("tuned", self.base, models.fine_tune, self.scaled(100))

    def kept(self, study: str, settings: dict[str, Any], compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `compute` returns, from the study's folder if it has been run with these settings."""
        settings = settings | {"size": self.size}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
        path = self.out / study / f"{digest}.json"
        if not path.exists():
            text = json.dumps({"settings": settings, "result": compute()})
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(text)
            partial.replace(path)
        return json.loads(path.read_text())["result"]

    def _model(self, name: str, start: Callable[[], Any], train: Callable[[Any, int], None], steps: int) -> Any:
        folder = self.out / "models" / f"{name}-{steps}"
        if not folder.exists():
            model = start()
            with torch.enable_grad():
                train(model, steps)
            partial = folder.with_suffix(".partial")
            model.save_pretrained(partial)
            partial.replace(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
