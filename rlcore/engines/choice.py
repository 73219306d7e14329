"""Which engine a run uses, and whether its settings fit that engine. Nothing here imports vLLM."""

from rlcore.config.schema.experience import RolloutConfig
from rlcore.core.errors import UserError
from rlcore.core.machine import Machine
from rlcore.engines.vllm.settings import TESTED_RELEASE, check_arguments, is_tested
from rlcore.families.architecture import Architecture
from rlcore.layers.kind import SplitSize

KV_CACHE_GIB = 2.0  # unless the recipe states a size; vLLM on a GPU takes a share of the memory instead
_VOCAB_PADDING = 64
_HOW_TO_INSTALL = f"`pip install 'vllm=={TESTED_RELEASE}.*'` for GPUs, or `make install-vllm` for CPUs"


def choose_engine(
    rollout: RolloutConfig, model: Architecture, machine: Machine, family: str = "", is_users_family: bool = False
) -> tuple[str, str]:
    """The engine's name in the recipe, and its description for the user."""
    setting = _setting_that_needs_vllm(rollout)
    if rollout.engine == "builtin":
        check_engine_settings(rollout, model)
        return "builtin", "built-in"
    if obstacle := _vllm_obstacle(rollout, model, machine):
        if setting:
            raise UserError(
                f"{setting} needs vLLM, but {obstacle}; drop the setting, or install vLLM: {_HOW_TO_INSTALL}"
            )
        return "builtin", f"built-in, because {obstacle}"
    if is_users_family and not setting:
        return "builtin", f"built-in, because vLLM may not know your family {family}; rollout.engine=vllm tries it"
    if not is_tested(machine.vllm_version or ""):
        mismatch = f"vLLM {machine.vllm_version} is installed, and rlcore works only with vLLM {TESTED_RELEASE}"
        if setting:
            raise UserError(f"{setting} cannot be used: {mismatch}; install that: {_HOW_TO_INSTALL}")
        if machine.device_kind == "cuda":  # falling back would waste the GPUs, and nobody might notice
            raise UserError(f"{mismatch}; install that ({_HOW_TO_INSTALL}), or set rollout.engine=builtin")
        return "builtin", f"built-in, because {mismatch}"
    check_vllm_settings(rollout, model)
    return "vllm", f"vLLM {machine.vllm_version}"


def check_engine_settings(rollout: RolloutConfig, model: Architecture) -> None:
    """Refuse what a run would refuse on every machine."""
    if setting := _setting_that_needs_vllm(rollout):
        if rollout.engine == "builtin":
            raise UserError(f"{setting} needs vLLM, but rollout.engine=builtin; drop one of them")
        check_vllm_settings(rollout, model)


def _setting_that_needs_vllm(rollout: RolloutConfig) -> str | None:
    settings = {
        "rollout.engine=vllm": rollout.engine == "vllm",
        f"rollout.tp={rollout.tp}": rollout.tp > 1,
        f"rollout.ep={rollout.ep}": rollout.ep > 1,
        "rollout.vllm": bool(rollout.vllm),
    }
    return next((setting for setting, is_set in settings.items() if is_set), None)


def _vllm_obstacle(rollout: RolloutConfig, model: Architecture, machine: Machine) -> str | None:
    if not machine.vllm_version:
        return "vLLM is not installed"
    device_kind, built_for = machine.device_kind, "cpu" if "cpu" in machine.vllm_version else "cuda"
    if built_for != device_kind:
        return f"the installed vLLM is built for {built_for}, and this run is on {device_kind}"
    if device_kind == "cpu":
        if rollout.replay_routing and not all(sublayer.vllm_cpu_caches_prefixes for sublayer in model.sublayers):
            return "on CPUs vLLM has no prefix cache for this model's layers, and rollout.replay_routing needs one"
        return next(filter(None, (sublayer.vllm_cpu_obstacle() for sublayer in model.sublayers)), None)
    return None


def _split_by_vllm(model: Architecture, with_ep: bool) -> list[SplitSize]:
    """A replica's ranks also share the experts: with EP their number, and else the channels of each."""
    return [size for size in model.split_sizes() if size.degree in ("tp", "ep" if with_ep else "expert_tp")]


def vllm_tp_sizes(model: Architecture, with_ep: bool = False) -> list[int]:
    """The values that `rollout.tp` may have. `with_ep` says that `rollout.ep` equals it."""
    sizes = [*_split_by_vllm(model, with_ep), SplitSize("tp", model.padded_vocab(_VOCAB_PADDING), "tokens")]
    return [
        tp
        for tp in range(1, model.heads + 1)
        if all(each.size % tp == 0 or (each.may_replicate and tp % each.size == 0) for each in sizes)
    ]


def check_vllm_settings(rollout: RolloutConfig, model: Architecture) -> None:
    if with_ep := rollout.ep > 1:
        _check_expert_parallelism(rollout, model)
    if rollout.tp not in (valid := vllm_tp_sizes(model, with_ep)):
        sizes = ", ".join(f"{each.size} {each.name}" for each in _split_by_vllm(model, with_ep))
        keys = f"rollout.tp={rollout.tp}" + f" with rollout.ep={rollout.ep}" * with_ep
        raise UserError(
            f"{keys} does not fit this model's {sizes} and {model.vocab} tokens; use {' or '.join(map(str, valid))}"
        )
    if rollout.temperature < 0.01:
        raise UserError(
            f"rollout.temperature={rollout.temperature} must be at least 0.01, because vLLM would silently raise a "
            "lower one"
        )
    check_arguments(rollout.vllm)
    if rollout.replay_routing and not rollout.vllm.get("enable_prefix_caching", True):
        raise UserError(
            "rollout.replay_routing=true needs vLLM's prefix cache; remove rollout.vllm.enable_prefix_caching"
        )


def _check_expert_parallelism(rollout: RolloutConfig, model: Architecture) -> None:
    if not any(rule.experts for rule in model.tensor_rules()):
        raise UserError(f"rollout.ep={rollout.ep} has no effect: this model has no experts that rlcore can split")
    if rollout.ep != rollout.tp:
        raise UserError(
            f"rollout.ep={rollout.ep} must be 1 or equal rollout.tp={rollout.tp}: "
            "vLLM spreads the experts over all ranks of a replica, or over none"
        )
