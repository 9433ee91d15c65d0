"""Logs to Weights & Biases."""

import json
import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.config.saving import config_to_dict
from rollgrad.errors import UserError, first_line
from rollgrad.storage.atomic import replacing

log = logging.getLogger(__name__)

_LOCAL_MODES = ("offline", "dryrun", "disabled")
_SETTINGS = {
    "console": "off",
    "reinit": "create_new",  # beside any run that the user's own program has open
    # The command line and the code may hold the secrets that the configuration masks.
    "x_disable_meta": True,
    "disable_git": True,
    "save_code": False,
    "x_save_requirements": False,
}


@dataclass
class _Sent:
    """The last steps sent to a W&B run. Its history cannot be rewound, so a resumed run skips these."""

    id: str
    project: str
    step: int = 0
    evaluation: int = -1


def check_wandb(project: bool | str) -> None:
    try:
        with _client() as wandb:
            wandb.Settings(project=_project(project))
            # `wandb.setup()` would give the same settings, but starts a process and writes its log.
            mode = wandb.sdk.wandb_setup.singleton().settings.mode
            ready = mode in _LOCAL_MODES or wandb.run is not None or wandb.login(prompt=False, verify=False)
    except Exception as error:
        raise UserError(f"log.wandb: {first_line(error)}") from None
    if not ready:
        raise UserError(
            "log.wandb: you are not logged in to Weights & Biases. Run `wandb login` or set WANDB_API_KEY; to log to "
            "disk alone, set WANDB_MODE=offline."
        )


class Wandb:
    def __init__(self, config: Config, folder: Path, step: int) -> None:
        check_wandb(config.log.wandb)  # or `init` would prompt
        project, files = _project(config.log.wandb), folder.resolve() / "wandb"
        files.mkdir(parents=True, exist_ok=True)
        self._record = files / "sent.json"
        self._sent = (_load_sent(self._record, project) if step else None) or _Sent(secrets.token_hex(6), project)
        with ExitStack() as stack:
            self._wandb = stack.enter_context(_client(WANDB_DATA_DIR=str(files), WANDB_CACHE_DIR=str(files / "cache")))
            self._run = self._wandb.init(
                id=self._sent.id,
                resume="allow",
                project=project,
                name=os.environ.get("WANDB_NAME") or files.parent.name,
                dir=files.parent,
                config=config_to_dict(config),
                allow_val_change=True,
                settings=_SETTINGS,
            )
            # W&B's own step closes with its row, and an evaluation comes after that.
            self._run.define_metric("step", hidden=True)
            self._run.define_metric("*", step_metric="step")
            self._save_sent()
            self._stack = stack.pop_all()
        if self._run.settings.mode not in _LOCAL_MODES:
            log.info("Weights & Biases shows this run at %s", self._run.url)

    def step(self, step: int, scalars: Mapping[str, float], table: Sequence[Mapping[str, Any]]) -> None:
        if step > self._sent.step:
            row: dict[str, Any] = {"step": step, **scalars}
            if table:
                row["samples"] = self._wandb.Table(columns=[*table[0]], data=[[*each.values()] for each in table])
            self._run.log(row)
            self._sent.step = step
            self._save_sent()

    def evaluation(self, step: int, scalars: Mapping[str, float]) -> None:
        if step > self._sent.evaluation:
            self._run.log({"step": step, **scalars})
            self._sent.evaluation = step
            self._save_sent()

    def close(self, *, failed: bool) -> None:
        with self._stack:
            self._run.finish(exit_code=int(failed))

    def _save_sent(self) -> None:
        with replacing(self._record) as file:
            file.write_text(json.dumps(asdict(self._sent)) + "\n", encoding="utf-8")


def _project(setting: bool | str) -> str:
    return setting if isinstance(setting, str) else os.environ.get("WANDB_PROJECT") or "rollgrad"


def _load_sent(record: Path, project: str) -> _Sent | None:
    try:
        sent = _Sent(**json.loads(record.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return None
    return sent if sent.project == project else None


@contextmanager
def _client(**variables: str) -> Iterator[Any]:
    """Yields the wandb module, configured by these environment variables unless the user has set them."""
    import wandb

    # Without a limit, a run would wait for ever at its end for a server that has gone.
    wanted = {"WANDB_SILENT": "true", "WANDB_FINISH_TIMEOUT": "120", **variables}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    in_use = "WANDB_SERVICE" in os.environ  # by the user's own program
    os.environ.update(added)
    try:
        yield wandb
    finally:
        try:
            if not in_use:
                with suppress(SystemExit):  # how it reports that its own process had died
                    wandb.teardown()
        finally:
            for name in added:
                os.environ.pop(name, None)
