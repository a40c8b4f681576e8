"""The dashboard as an ASGI app, for the host's own web server.

That server logs paths, so here the token follows a `#`, which a browser never sends. The page puts
it in a header. Its own files hold no data, and need no token.
"""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any, TypeAlias
from urllib.parse import quote

from granules.host.dashboard.site import (
    LOOPBACK,
    NO_TOKEN,
    Response,
    Site,
    host_name,
    refusal,
    response,
)

Message: TypeAlias = MutableMapping[str, Any]


class DashboardApp:
    """What `Runtime.dashboard_app` returns. Mount it at a PREFIX, and open `PREFIX/#TOKEN`."""

    def __init__(self, site: Site, hosts: Iterable[str]) -> None:
        self._site, self._hosts = site, LOOPBACK | set(map(host_name, hosts))

    @property
    def token(self) -> str:
        """The secret that follows the `#` of the page's address."""
        return self._site.token

    async def __call__(
        self,
        scope: Message,
        receive: Callable[[], Awaitable[Message]],
        send: Callable[[Message], Awaitable[None]],
    ) -> None:
        import asyncio

        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return
        status, headers, body = await asyncio.to_thread(self._answer, scope)
        pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": pairs})
        await send({"type": "http.response.body", "body": body * (scope["method"] != "HEAD")})

    def _answer(self, scope: Message) -> Response:
        def header(name: bytes) -> str:
            return b",".join(v for key, v in scope["headers"] if key == name).decode("latin-1")

        name = scope["path"].rpartition("/")[2]  # all files are in one folder, under any prefix
        # A probe comes by whatever address the machine has, and learns nothing of the jobs.
        host = "localhost" if name == "healthz" else header(b"host")
        if refused := refusal(scope["method"], host, self._hosts):
            return refused
        if name and scope["path"] == scope.get("root_path"):
            return response(307, b"", Location=f"./{quote(name)}/")
        if name == "status.json" and not self._site.admits(header(b"granules-token")):
            return NO_TOKEN
        return self._site.answer(name, scope["query_string"].decode("latin-1"))
