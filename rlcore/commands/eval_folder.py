"""What `rlcore eval` writes. docs/evaluation.md describes the format."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rlcore.chat.marked_text import Decode
from rlcore.config.sets import SetSampling
from rlcore.core.errors import UserError
from rlcore.core.files import expanded, replace_text, writing
from rlcore.core.version import __version__
from rlcore.monitor.console import Results
from rlcore.monitor.metrics import for_json
from rlcore.run.evaluation import SetResult
from rlcore.run.log import sample_record

FORMAT_VERSION = 2  # in 1, a sample that had failed had no reward, and was in no figure of the reward


@dataclass
class EvalFolder:
    path: Path
    results: Results = field(default_factory=dict)

    @classmethod
    def at(cls, output: str | None, name: str) -> "EvalFolder":
        unique = f"evals/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        path = expanded(output or unique).absolute()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UserError(f"--output {path} already exists, and is not overwritten; choose a new or empty folder")
        return cls(path)

    def begin(self, recipe_yaml: str) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            replace_text(self.path / "recipe.yaml", recipe_yaml)

    def add(
        self, model: str, path: str, name: str, result: SetResult, sampling: SetSampling | None, decode: Decode
    ) -> None:
        """At once, so that a later failure loses nothing."""
        if result.rows:
            with writing(file := self.path / "samples" / model / f"{name}.jsonl"):
                file.parent.mkdir(parents=True, exist_ok=True)
                records = _records(result, decode)
                replace_text(file, "".join(json.dumps(record, default=str) + "\n" for record in records))
        self.results.setdefault(model, {"path": path, "sets": {}})["sets"][name] = {
            "sampling": sampling and asdict(sampling),
            "metrics": for_json(result.metrics),
            "sources": {source: for_json(metrics) for source, metrics in result.by_source.items()},
        }
        with writing(file := self.path / "results.json"):
            replace_text(
                file, json.dumps({"format": FORMAT_VERSION, "rlcore": __version__, "models": self.results}, indent=2)
            )


def _records(result: SetResult, decode: Decode) -> Iterator[dict[str, Any]]:
    for task, _, group in result.rows:
        for number, sample in enumerate(group.samples):
            own = {"pass": number, "where": task.where, "source": task.source, "answer": task.answer}
            parts = for_json(sample.score.parts) if sample.score else None
            yield sample_record(group, sample, decode) | own | {"parts": parts}
