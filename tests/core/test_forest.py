import numpy as np
import pytest

from rlcore.core.forest import Forest
from tests.support.forests import depth_of, random_paths


@pytest.mark.parametrize("depth", [1, 2, 5])
@pytest.mark.parametrize("seed", range(4))
def test_each_distinct_prefix_is_one_token_that_sees_its_ancestors(seed, depth):
    paths = random_paths(seed, depth)
    forest = Forest.of(paths)
    assert depth_of(forest) == depth
    assert len(forest) == len({tuple(path[:end]) for path in paths for end in range(1, len(path) + 1)})

    visible, counts = np.zeros((len(forest), len(forest)), bool), np.zeros(len(forest), int)
    for path, segment in zip(paths, forest.last_segments, strict=True):
        places = forest.path_to(segment)
        assert forest.ids[places].tolist() == path.tolist()
        assert forest.positions[places].tolist() == list(range(len(path)))
        visible[np.ix_(places, places)] |= np.tri(len(path), dtype=bool)
        counts[places] += 1
    places = np.arange(len(forest))
    assert np.array_equal(visible, (places <= places[:, None]) & (places[:, None] < forest.subtree_ends))
    assert np.array_equal(counts, forest.path_counts)
    assert forest.attended == (2 * visible.sum() - len(forest)) // 2
    assert forest.ids[: len(paths[0])].tolist() == paths[0].tolist()


def test_padding_is_a_tree_of_no_sequence():
    forest = Forest.of([np.array([0, 0, 7], np.int32)]).padded(2)
    assert forest.subtree_ends.tolist() == [3, 3, 3, 5, 5]
    assert forest.path_counts.tolist() == [1, 1, 1, 0, 0]
    assert len(Forest.of([]).padded(1)) == 1


def test_a_history_that_branches_at_every_turn_needs_no_recursion():
    paths = [np.append(np.zeros(turn, np.int32), np.int32(1)) for turn in range(1100)]
    assert depth_of(Forest.of(paths)) == 1099
