"""Only someone who has the link that the studio has printed gets in. Other users of the machine can reach loopback."""

import hmac
from dataclasses import dataclass

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_REFUSAL = "Open the whole link, with its token, that `rlcore studio` has printed. After that, this address works too."


@dataclass(frozen=True)
class TokenGate:
    """The link's token is exchanged for a cookie, which every later request and socket must bring."""

    app: ASGIApp
    token: str
    cookie: str  # a browser shares cookies between a host's ports, so each studio has its own name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.app if scope["type"] == "lifespan" else self._answer(HTTPConnection(scope)))(scope, receive, send)

    def _answer(self, request: HTTPConnection) -> ASGIApp:
        is_page = request.scope["type"] == "http"
        if is_page and self._is_token(request.query_params.get("token")):
            view = request.url.remove_query_params("token").query
            path = "/" + request.url.path.lstrip("/\\")
            redirect = RedirectResponse(f"{path}?{view}" if view else path, status_code=303)
            redirect.set_cookie(self.cookie, self.token, httponly=True, samesite="lax")
            return redirect
        if self._is_token(request.cookies.get(self.cookie)):
            return self.app
        return PlainTextResponse(_REFUSAL, status_code=403) if is_page else WebSocketClose()

    def _is_token(self, given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), self.token.encode())
