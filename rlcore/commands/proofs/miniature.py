"""A cluster's recipe, cut down to what a laptop runs in minutes. Each cut is noted, as something left untried."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from rlcore.cluster.hardware import this_machine
from rlcore.commands.proofs.short_runs import JITTER
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import SplitConfig
from rlcore.config.schema.running import CheckpointConfig, LogConfig, RayConfig, RunConfig
from rlcore.config.schema.tasks import RewardPartConfig
from rlcore.core.errors import UserError
from rlcore.core.roles import Role
from rlcore.core.urls import Url
from rlcore.engines.choice import choose_engine
from rlcore.families.architecture import Architecture
from rlcore.families.registry import read_architecture, read_scalar_architecture
from rlcore.formats import hf_folder
from rlcore.formats.random_model import copy_tokenizer, shrunk_config, write_random_model
from rlcore.run.model_files import ModelFiles

ROWS, HELD_OUT_ROWS, PROMPTS, SAMPLES, NEW_TOKENS, LAYERS = 256, 4, 4, 4, 16, 4


@dataclass
class Miniature:
    original: Recipe
    models: Mapping[Role, ModelFiles]
    folder: Path
    untried: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.recipe = copy.deepcopy(self.original)
        policy = self._shrink_models()
        self._shrink_layout(policy)
        self._shrink_work()
        self._keep_to_the_folder()
        if not self.recipe.is_supervised:
            self._add_jitter()

    def _shrink_models(self) -> Architecture:
        model, small = self.recipe.model, dict[str, Architecture]()
        for files in {files.key: files for files in self.models.values() if files.key != "model.path"}.values():
            side = next(side.config for side in self.recipe.side_models.values() if f"{side.key}.path" == files.key)
            side.path, small[files.key] = self._tiny_copy(files, is_scalar=True)
            side.revision = None
        model.path, small["model.path"] = self._tiny_copy(self.models["policy"], is_scalar=False)
        model.revision, model.config_overrides, model.dtype, model.kernels = None, {}, "auto", "auto"
        model.lora.rank = min(model.lora.rank, 8)
        self.untried.append("the real weights, so whether they fit (see `rlcore plan`), and whether the run learns")
        self.untried.append("GPUs: CUDA's kernels, NCCL, several nodes, and the cluster's launcher")
        return small["model.path"]

    def _tiny_copy(self, files: ModelFiles, *, is_scalar: bool) -> tuple[str, Architecture]:
        config, folder = shrunk_config(files.config, files.architecture, LAYERS), self.folder / files.key
        read = read_scalar_architecture if is_scalar else read_architecture
        small = read(config, f"a tiny copy of {files.path}", self.recipe.model)
        if (small.hidden, small.layers) != (config["hidden_size"], LAYERS):
            raise UserError(f"{files.path} cannot be shrunk: its family does not name its sizes as Llama does")
        # A critic that starts from a language model finds that model's tensors.
        stored = read_architecture(config, "config.json", self.recipe.model) if small.head == "new score" else small
        write_random_model(config, stored, folder, torch.float32)
        code = self.recipe.model.trust_remote_code
        copy_tokenizer(hf_folder.fetch(files.path, files.commit, weights=False, code=code), folder)
        return str(folder), small

    def _shrink_layout(self, policy: Architecture) -> None:
        recipe, rollout = self.recipe, self.recipe.rollout
        # An unset `dp` fills the cluster. On a single GPU it is 1, but 2 leaves nothing out.
        _halve(recipe.parallel, has_dp=recipe.parallel.dp != 1)
        recipe.parallel.threads, recipe.launcher, recipe.ray = None, "auto", RayConfig()
        for _, side, _ in recipe.side_models.values():
            if side.placement == "separate":
                _halve(side.parallel, has_dp=(side.parallel.dp or 1) > 1)
        if not recipe.generates:
            return
        wanted, family = rollout.engine, self.models["policy"].config["model_type"]
        rollout.engine, description = choose_engine(
            replace(rollout, engine="auto", tp=1, vllm={}), policy, this_machine("cpu"), family
        )
        rollout.engine = "builtin" if wanted == "builtin" else rollout.engine
        if wanted != "builtin" and rollout.engine == "builtin":
            self.untried.append(f"vLLM and its rollout.tp: the engine is {description} (`make install-vllm`)")
        if rollout.vllm:
            self.untried.append("rollout.vllm, whose arguments may need a GPU")
        is_separate = rollout.placement == "separate"
        can_split = rollout.engine == "vllm" and (
            is_separate or recipe.parallel.tp * recipe.parallel.pp * (recipe.parallel.dp or 1) > 1
        )
        rollout.tp, rollout.vllm, rollout.kv_cache_gib = min(rollout.tp, 1 + can_split), {}, 0.25
        rollout.replicas = min(rollout.replicas or 2, 2) if is_separate else None

    def _shrink_work(self) -> None:
        recipe, train, algorithm = self.recipe, self.recipe.train, self.recipe.algorithm
        train.prompts_per_step, train.epochs = min(train.prompts_per_step, PROMPTS), None
        train.minibatches, train.update_epochs = min(train.minibatches, 2), min(train.update_epochs, 2)
        recipe.sft.steps, recipe.sft.prompts_per_step, recipe.critic.warmup_steps = min(recipe.sft.steps, 1), None, 0
        if recipe.buffer.new_per_step:
            share = recipe.buffer.new_per_step / self.original.train.prompts_per_step
            recipe.buffer.new_per_step = max(1, int(share * train.prompts_per_step))
        for own in recipe.data.sets.values() or [recipe.data]:
            own.max_rows = min(own.max_rows or ROWS, ROWS)
        for held_out in recipe.eval.sets.values():
            held_out.max_rows = min(held_out.max_rows or HELD_OUT_ROWS, HELD_OUT_ROWS)
        for block in [recipe.eval, *recipe.eval.sets.values()]:
            block.passes = block.passes and min(block.passes, 2)
            block.max_new_tokens = block.max_new_tokens and min(block.max_new_tokens, NEW_TOKENS)
        self.untried.append(f"rows after the first {ROWS} of a set, or {HELD_OUT_ROWS} held out (see `rlcore check`)")
        if recipe.generates:
            recipe.rollout.max_new_tokens = min(recipe.rollout.max_new_tokens, NEW_TOKENS)
            self.untried.append(
                f"the real model's replies: these are up to {NEW_TOKENS} random tokens, and call no tool"
            )
        if not recipe.is_supervised:
            algorithm.group_size = min(algorithm.group_size, SAMPLES)
            algorithm.overlong_tokens = algorithm.overlong_tokens and min(
                algorithm.overlong_tokens, recipe.rollout.max_new_tokens
            )
        if (sampling := algorithm.dynamic_sampling).enabled:
            if sampling.part != "score":
                self.untried.append(f"algorithm.dynamic_sampling.part={sampling.part}, which would filter every group")
            sampling.part, sampling.oversample, sampling.retries, sampling.when_short = "score", 1.5, 1, "train"

    def _keep_to_the_folder(self) -> None:
        """Nothing of the user's is written to."""
        recipe, buffer = self.recipe, self.recipe.buffer
        recipe.run = RunConfig(dir=str(self.folder / "run"), mode=recipe.run.mode, max_restarts=0)
        if recipe.log.custom or recipe.log.wandb.project:
            self.untried.append("writing to W&B, or to your own loggers")
        recipe.log = LogConfig()
        if recipe.checkpoint.start_from:
            self.untried.append("checkpoint.start_from, which holds the real model")
        own = recipe.checkpoint
        recipe.checkpoint = replace(own, start_from=None) if own.enabled else CheckpointConfig()
        if best := recipe.checkpoint.best:  # there are fewer passes
            recipe.checkpoint.best = re.sub(r"pass@\d+$", "pass@1", best)
        if buffer.store and recipe.run.mode != "train":
            self.untried.append(f"writing to {buffer.store}; a temporary store stands in for it")
            is_database = isinstance(buffer.store, Url)
            buffer.store = (
                Url.of(f"sqlite:///{self.folder}/store.db") if is_database else str(self.folder / "store.jsonl")
            )

    def _add_jitter(self) -> None:
        recipe = self.recipe
        for rule in [recipe.reward, *(own.reward for own in recipe.data.sets.values())]:
            if rule.name or rule.parts:
                rule.parts["rehearsal"] = RewardPartConfig(JITTER, weight=1e-3)


def _halve(split: SplitConfig, *, has_dp: bool) -> None:
    """Every degree above 1 becomes 2."""
    for name in ("tp", "pp", "vpp", "ep", "expert_tp"):
        setattr(split, name, min(getattr(split, name), 2))
    split.dp, split.stage_layers = max(1 + has_dp, split.dp_step), None
