import gzip
import json

from tests.support.runs import read_jsonl, train_in_pool


def test_each_rank_traces_the_chosen_steps_with_their_phases(cpu_ranks, tiny_recipe, tmp_path):
    run = train_in_pool(
        cpu_ranks(2), tiny_recipe, tmp_path, "run.profile_steps=[2] eval.sets={} rollout.max_new_tokens=3"
    )
    files = sorted(run.glob("traces/*/*"))
    assert [str(file.relative_to(run)) for file in files] == [f"traces/step_2/rank_{n}.json.gz" for n in (0, 1)]
    names = {event.get("name") for event in json.loads(gzip.decompress(files[1].read_bytes()))["traceEvents"]}
    assert {
        "rollout: generate",
        "update: compute_gradients",
        "update: apply_gradients",
        "weight_sync: sync_weights",
    } < names
    assert all(row["perf/mfu"] > 0 for row in read_jsonl(run / "metrics.jsonl"))
