"""The sizes of the pieces in which the trainer's kernels work. The planner counts them too."""

CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**28}  # a CPU's cache holds the first; a GPU needs the second to be busy
KEPT_LOGITS = {"cpu": 2**26, "cuda": 0}  # up to this many, the backward pass need not compute them again
# On CPUs, the attention's probabilities are kept for the backward pass up to this many keys. Beyond it they are
# computed again in tiles, so memory stays linear in the tokens.
KEPT_CONTEXT = 256
TILE_SCORES = 2**22
