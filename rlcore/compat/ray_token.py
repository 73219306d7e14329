"""Ray reads its token once per process, so a second run there would present the first one's."""


def forget_token() -> None:
    """Call it right before `ray.init`: a thread that finds no token in the meantime aborts the process."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]  # missing from its stub

    AuthenticationTokenLoader.instance().reset_cache()
