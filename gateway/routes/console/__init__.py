"""The console: static files that hold no data. Their script asks the admin routes, with the user's key."""

from functools import cache, partial
from importlib.resources import files

from multidict import CIMultiDict

from gateway.http.errors import no_such_route
from gateway.http.router import Role, Route
from gateway.routes.admin.incoming import AdminRequest
from middleware.reply import Reply

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = (
    "console.css",
    "icon.svg",
    "main.js",
    "ui.js",
    "charts.js",
    "spend.js",
    "traffic.js",
    "keys.js",
    "approvals.js",
)
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


async def _send_file(name: str, request: AdminRequest) -> Reply:
    admin = request.services.config.admin
    if not admin.key and not admin.keys:
        raise no_such_route("The console is off until the config has an admin key.")
    extension = name.rpartition(".")[2]
    headers = CIMultiDict(_HEADERS | {"content-type": f"{_TYPES[extension]}; charset=utf-8"})
    return Reply(body=_read(name), headers=headers)


@cache
def _read(name: str) -> bytes:
    return files(__name__).joinpath(name).read_bytes()


ROUTES = [
    Route("GET", "/", partial(_send_file, "index.html"), Role.PUBLIC),
    *(Route("GET", f"/console/{name}", partial(_send_file, name), Role.PUBLIC) for name in _FILES),
]
