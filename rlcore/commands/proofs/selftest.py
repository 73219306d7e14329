"""`rlcore selftest`: does this installation train correctly on the devices that it finds? It downloads nothing."""

import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from rlcore.cluster.launch import launcher_for
from rlcore.commands.proofs.jitter import JITTER
from rlcore.commands.proofs.selftest_checks import Checks, Outcome
from rlcore.commands.proofs.selftest_plan import planned_rows
from rlcore.commands.proofs.selftest_report import FILE, Report, Row
from rlcore.config.compose import escape, key_of
from rlcore.config.keys import is_within
from rlcore.config.load import load_recipe
from rlcore.config.schema import Recipe
from rlcore.core.errors import RunError, UserError
from rlcore.core.files import writing
from rlcore.monitor.console import say
from rlcore.run.folder import path_of

_KEYS = (
    *("launcher", "ray", "run.dir", "run.deadline", "model.kernels", "model.fuse"),
    *("rollout.engine", "rollout.tp", "rollout.vllm"),
    *(f"parallel.{name}" for name in ("tp", "cp", "pp", "dp", "vpp", "ep", "expert_tp")),
    *("parallel.sequence_parallel", "parallel.shard_parameters", "parallel.threads"),
)
_RECIPE = {
    "model": {"path": "random"},  # each check writes its own model and rows
    "data": {"path": "rows.jsonl"},
    "reward": {"name": JITTER},
    "algorithm": {"group_size": 4},
    "rollout": {"max_new_tokens": 16, "kv_cache_gib": 0.25, "ignore_eos": True},
    "train": {"steps": 2, "prompts_per_step": 4},
    "optim": {"lr": 1e-3},
}


def selftest(overrides: Sequence[str]) -> None:
    recipe, began = _recipe(overrides), time.monotonic()
    folder = path_of(recipe.run.dir, "selftest")
    with launcher_for(recipe) as launcher:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            scratch = TemporaryDirectory(prefix="models-", dir=folder, ignore_cleanup_errors=True)
        with scratch:
            Path(scratch.name).chmod(folder.stat().st_mode)  # a cluster's ranks may run as another user
            checks = Checks(recipe, launcher, Path(scratch.name))
            planned = list(planned_rows(checks))
            report = Report(folder / FILE, launcher.name, launcher.devices.kind, [row for row, _ in planned])
            say(f"selftest on {report.device}, by {report.launcher}; its results go to {report.file}\n")
            report.show_header()
            for row, check in planned:
                _run(row, check, checks, report)
                if not checks.installations:  # the ranks have not even started
                    break
    counts = [
        f"{count} {each}" for each in ("passed", "failed", "skipped", "unfinished") if (count := report.count(each))
    ]
    say(f"\n{', '.join(f'{name} {version}' for name, version in report.versions.items())}".rstrip())
    say(f"{', '.join(counts)}, in {time.monotonic() - began:.0f} s")
    if not report.has_passed:
        raise RunError(f"the selftest has failed; {report.file} has the details")


def _recipe(overrides: Sequence[str]) -> Recipe:
    for key in (key for key in map(key_of, overrides) if not is_within(key, _KEYS)):
        raise UserError(f"selftest does not take {key}; it makes its own models and data, and takes {', '.join(_KEYS)}")
    return load_recipe(escape(_RECIPE), overrides)


def _run(row: Row, check: Callable[[], Outcome] | None, checks: Checks, report: Report) -> None:
    report.save()
    began = time.monotonic()
    try:
        if check:
            has_passed, row.detail, row.figures = check()
            row.status = "skipped" if has_passed is None else "passed" if has_passed else "failed"
    except Exception as error:
        is_explained = isinstance(error, UserError | RunError)
        row.status, row.detail = "failed", str(error) if is_explained else traceback.format_exc().rstrip()
        launcher = checks.ranks
        if not launcher.restarts_ranks and launcher.devices.count > 1:  # they may be in different collectives now
            raise
        launcher.end_ranks()
        if "\n" in row.detail:
            print(row.detail, file=sys.stderr, flush=True)
    finally:
        row.seconds = round(time.monotonic() - began, 1)
        report.versions = checks.installations[0].versions if checks.installations else {}
        report.save()
        report.show(row)
    checks.clean_up()
