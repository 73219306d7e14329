"""A run on the controller: resolving its recipe, the session's calls, the loop, evaluation and the run folder."""
