"""Streamlit asks a web service for this machine's public address whenever a page of another origin connects."""


def keep_streamlit_local() -> None:
    from streamlit import net_util

    net_util.get_external_ip = net_util.get_internal_ip = lambda: None  # type: ignore[assignment]
