"""Starting Streamlit in this process, on loopback."""

import importlib.util
import os
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path

from rlcore.compat.streamlit_network import keep_streamlit_local
from rlcore.core.errors import UserError
from rlcore.core.files import expanded
from rlcore.core.user_code import refuse_users_code
from rlcore.monitor.console import say

ADDRESS = "127.0.0.1"
# As flags, these come before the user's own Streamlit settings.
_OPTIONS = {
    "server.address": ADDRESS,
    "server.allowedHosts": [ADDRESS, "localhost"],  # else a web page could reach it through a name of its own
    "server.enableCORS": True,
    "server.enableXsrfProtection": True,
    "server.enableAgentApi": False,
    "server.headless": True,
    "server.fileWatcherType": "none",
    "server.maxUploadSize": 1,
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "minimal",
    "client.showErrorLinks": False,
    "logger.hideWelcomeMessage": True,
    "logger.level": "warning",
    "runner.magicEnabled": False,
    "theme.light.primaryColor": "#2563eb",  # with a colour for each, Streamlit follows the system's theme
    "theme.dark.primaryColor": "#3b82f6",
}


def serve_studio(folder: str, port: int) -> None:
    if not importlib.util.find_spec("streamlit"):
        raise UserError('the studio needs Streamlit; run `pip install ".[studio]"` in the clone, or `make studio`')
    if (runs := expanded(folder)).is_file():
        raise UserError(f"{folder} is a file; name the folder that holds your runs")
    try:
        socket.create_server((ADDRESS, port)).close()
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "the highest is 65535"
        raise UserError(f"--port {port} cannot be used: {cause}; choose another") from None
    import streamlit
    import uvicorn
    from streamlit.web import bootstrap

    from rlcore.studio.token_gate import TokenGate

    keep_streamlit_local()
    refuse_users_code("the studio runs none of your code; `rlcore check` does")
    bootstrap.load_config_options(_OPTIONS | {"server.port": port})
    script, token = Path(__file__).with_name("app.py"), secrets.token_urlsafe(24)
    sys.argv = [str(script), str(runs)]
    app = TokenGate(streamlit.App(script), token, f"rlcore_studio_{port}")
    say(
        f"The studio is at http://{ADDRESS}:{port}/?token={token}\n"
        f"It shows the runs in {runs.absolute()}; Ctrl-C ends it."
    )
    with suppress(KeyboardInterrupt):
        uvicorn.run(app, host=ADDRESS, port=port, log_level="warning", timeout_graceful_shutdown=2)
