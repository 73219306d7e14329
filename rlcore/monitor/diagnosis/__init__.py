"""Why a run does not learn. `rlcore doctor` replays the very checks that a run makes after each step."""
