"""Whose routes a token gets when several samples share it.

The trainer computes a shared token once, but each sample's engine has routed it for itself, on another replica or
with other weights. Which samples meet in a micro-batch depends on the layout. So the choice is made once, for the
whole batch, and every sample that contains the token then names the same routes.
"""

from collections.abc import Sequence

from rlcore.core.batch import TrainGroup, TrainSample, annotated, forest_of, samples_of
from rlcore.core.routes import RouteSpan, clipped


def with_routes(batch: Sequence[TrainGroup]) -> list[TrainGroup]:
    """Each token gets the routes of the sample with the newest weights; among equals, of the first in the batch."""
    samples = samples_of(batch)
    if not any(map(_own_spans, samples)):
        return list(batch)
    forest, by_segment = forest_of(batch), dict[int, list[RouteSpan]]()
    number: int | None
    for sample, number in sorted(zip(samples, forest.last_segments, strict=True), key=lambda pair: -_version(pair[0])):
        while number is not None and number not in by_segment:
            segment = forest.segments[number]
            by_segment[number] = clipped(_own_spans(sample), segment.position, segment.position + len(segment.tokens))
            number = segment.parent
    from_root: list[tuple[RouteSpan, ...]] = []
    for number, segment in enumerate(forest.segments):  # a parent comes before its children
        from_root.append((*(() if segment.parent is None else from_root[segment.parent]), *by_segment[number]))
    chosen = {sample.key: from_root[last] for sample, last in zip(samples, forest.last_segments, strict=True)}
    return annotated(batch, "routes", chosen)


def replayed_ratio(batch: Sequence[TrainGroup]) -> float:
    """The share of the tokens that the policy reads for which it has routes."""
    read = sum(len(group.prompt_ids) + length for group in batch for length in group.input_lengths)
    return sum(span.stop - span.start for sample in samples_of(batch) for span in sample.routes) / read


def _own_spans(sample: TrainSample) -> tuple[RouteSpan, ...]:
    return sample.trajectory.routes.spans if sample.trajectory.routes else ()


def _version(sample: TrainSample) -> int:
    return min((span.version for span in _own_spans(sample)), default=-1)
