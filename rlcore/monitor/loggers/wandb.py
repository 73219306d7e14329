"""Weights & Biases. A resumed run goes on in the same run there."""

import os

from rlcore.config.schema.running import WandbConfig
from rlcore.core.errors import RunError
from rlcore.monitor.console import printable, say
from rlcore.monitor.loggers.protocol import RunInfo, SampleRecord
from rlcore.monitor.metrics import Metrics

_COLUMNS = ("group", "reward", "finish_reason", "prompt", "response")


class WandbLogger:
    def __init__(self, config: WandbConfig, run: RunInfo) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # else even an offline run reports to W&B
        import wandb

        settings = wandb.Settings(
            console="off",
            silent=True,
            # The command line may hold a database's password; the rest is about the controller's machine alone.
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            disable_git=True,
        )
        mode = config.mode or wandb.setup(settings).settings.mode
        is_online = mode not in ("offline", "dryrun", "disabled")
        if is_online and not wandb.login(prompt=False, verify=False):
            raise RunError("there is no API key; run `wandb login`, or set log.wandb.mode=offline")
        self._run = wandb.init(
            project=config.project,
            entity=config.entity,
            name=config.name or run.run_dir.name,
            group=config.group,
            tags=config.tags,
            mode=mode,  # type: ignore[arg-type]
            id=run.run_id,
            resume="allow" if is_online else None,
            dir=run.run_dir,
            config=run.recipe,
            allow_val_change=True,
            reinit="create_new",  # the calling program may have a run of its own
            settings=settings,
        )
        # W&B drops what is logged at an earlier step of its own, and a resume repeats steps.
        self._run.define_metric("*", step_metric="step")
        if is_online:
            say(f"W&B     {self._run.url}")

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log({"step": step, **metrics})

    def log_samples(self, step: int, samples: list[SampleRecord]) -> None:
        import wandb

        rows = [[_cell(sample[name]) for name in _COLUMNS] for sample in samples]
        self._run.log({"step": step, "samples": wandb.Table(list(_COLUMNS), rows)})

    def close(self) -> None:
        self._run.finish()


def _cell(value: object) -> object:
    return printable(value) if isinstance(value, str) else value
