import pytest
import requests

from tests.support.studio import running_studio

pytest.importorskip("streamlit")
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}


def test_nothing_is_served_without_the_token(tmp_path):
    with running_studio(tmp_path) as (port, link), requests.Session() as session:
        session.trust_env, root = False, f"http://127.0.0.1:{port}"
        socket = {"url": f"{root}/_stcore/stream", "headers": UPGRADE | {"Sec-WebSocket-Key": "A" * 22 + "=="}}
        for path in ("/", "/runs", "/_stcore/health", "/?token=", "/?token=é", "/media/x"):
            assert session.get(root + path).status_code == 403
        assert session.get(**socket).status_code == 403
        page = session.get(link)
        assert (page.status_code, page.url) == (200, f"{root}/")
        assert (
            session.get(**socket | {"headers": socket["headers"] | {"Origin": "http://x.invalid"}}).status_code == 403
        )
        assert session.get(**socket).status_code == 101
