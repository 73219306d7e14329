"""The policy's gradients for a share of a mini-batch."""

from torch import Tensor

from rlcore.algorithms.losses import LossInputs
from rlcore.algorithms.registry import algorithm_for
from rlcore.config.schema import AlgorithmConfig
from rlcore.core.batch import GradientReport, Share, TrainSample
from rlcore.trainer.optimizer import Optimizer
from rlcore.trainer.packing import Pack, by_sample
from rlcore.trainer.pipeline import Pipeline

_Report = tuple[list[TrainSample], Tensor, dict[str, Tensor]]


def compute_policy_gradients(
    pipeline: Pipeline, optimizer: Optimizer, share: Share, config: AlgorithmConfig
) -> GradientReport:
    """Every term is a local sum over one global denominator, so no split of the batch can change it."""
    loss_function = algorithm_for(config).loss

    def finish(pack: Pack, logprobs: Tensor, entropy: Tensor) -> tuple[Tensor, _Report]:
        old_logprobs = pack.gather(lambda sample: sample.old_logprobs)
        engine_logprobs = pack.gather(lambda sample: sample.trajectory.logprobs)
        advantages = pack.gather(lambda sample: sample.advantages)
        assert engine_logprobs is not None and advantages is not None
        inputs = LossInputs(
            logprobs=logprobs,
            entropy=entropy,
            old_logprobs=logprobs.detach() if old_logprobs is None else old_logprobs,
            engine_logprobs=engine_logprobs,
            advantages=advantages,
            reference_logprobs=pack.gather(lambda sample: sample.reference_logprobs),
        )
        result = loss_function(inputs, config)
        terms = {"loss": result.loss, **result.metrics} if pack.samples else {}
        sums = {name: values.detach().double().sum() for name, values in terms.items()}
        return result.loss.sum() / share.total_scored_tokens, (pack.samples, logprobs.detach(), sums)

    optimizer.zero_gradients()
    report = GradientReport({}, {})
    for samples, logprobs, sums in pipeline.run(optimizer.ddp, share, finish, backward=True):
        report.logprobs.update(by_sample(samples, logprobs))
        for name, total in sums.items():
            report.metrics[name] = report.metrics.get(name, 0.0) + total.item() / share.total_scored_tokens
    return report
