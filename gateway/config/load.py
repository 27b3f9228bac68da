import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config.checks import check
from gateway.config.convert import Converter
from gateway.config.document import SyntaxFault, parse
from gateway.config.errors import ConfigError, ConfigErrors
from gateway.config.oversight_checks import guardrails_of
from gateway.config.schema import Admin, Config
from middleware.store.redis.address import RedisAddress

_MAX_FILE = 32 * 2**20
_NEED_A_RESTART = (
    *(
        "listen",
        "workers",
        "store",
        "on_store_failure",
        "lease",
        "cache_size",
        "session_retention",
        "access_log",
    ),
)


@dataclass
class Loaded:
    config: Config
    path: Path
    source: bytes
    errors: ConfigErrors
    """Still open, for what only building the gateway can find."""
    environment: Mapping[str, str] = field(repr=False)

    def again(self) -> "Loaded":
        """The file as it is now, unless it changes what only a restart can."""
        new = load(self.path, self.environment)
        old, now = self.config, new.config
        changed = [(name,) for name in _NEED_A_RESTART if getattr(old, name) != getattr(now, name)]
        for place in (*changed, *([("admin", "listen")] if old.admin.listen != now.admin.listen else [])):
            new.errors.add(place, "a change to this takes a restart")
        new.errors.raise_any()
        return new

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def secrets(self) -> list[str]:
        """The credentials of providers, tools and stores, to be kept out of what is passed on or logged."""
        found = []
        for provider in self.config.providers.values():
            found += [*provider.api_key, (provider.proxy and provider.proxy.password) or ""]
        named = [provider.headers for provider in self.config.providers.values()]
        named += [tool.headers | tool.env for tool in self.config.tools.values()]
        named += [each.headers or {} for _, each in guardrails_of(self.config)]
        named += [each.options.headers for each in self.config.stack if each.name == "otel"]
        named += [self.config.approvals.webhook.headers] if self.config.approvals.webhook else []
        for name, value in (pair for pairs in named for pair in pairs.items()):
            if any(word in name.lower() for word in ("auth", "key", "token", "secret", "password")):
                found.append(value.removeprefix("Bearer "))
        found += [
            self.config.admin.key,
            *(each for key in self.config.admin.keys.values() for each in key.secret),
        ]
        for address in (self.config.store.ledger, self.config.store.cache, self.config.store.sessions):
            if isinstance(address, RedisAddress):
                found += [address.login[1], address.sentinel_login[1]]
        # Replacing something as short as "x" would mangle the text around it.
        return [secret for secret in found if len(secret) >= 8]


def scrub(secrets: Iterable[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "[redacted]")
    return text


def load(path: Path, environment: Mapping[str, str] = os.environ) -> Loaded:
    return loads(read(path), path, environment)


def load_admin(path: Path) -> Admin:
    """For a client of a running gateway, which must work also while the rest of the file is bad."""
    with suppress(SyntaxFault):
        if isinstance(sections := parse(read(path))[0].value, dict):
            converter, node = Converter(errors := ConfigErrors(path), os.environ), sections.get("admin")
            admin: Admin = converter.convert(node, Admin, ("admin",)) if node else Admin()
            errors.raise_any()
            return admin
    raise ConfigError(f"{path}: is not valid YAML; mend it, or give --url and SCALLION_ADMIN_KEY")


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE + 1)
    except OSError as error:
        mend = "; `scallion init` writes one" if isinstance(error, FileNotFoundError) else ""
        raise ConfigError(f"{path}: can't be read: {error.strerror}{mend}") from None
    if len(data) > _MAX_FILE:
        raise ConfigError(f"{path}: is larger than 32MiB")
    return data


def loads(data: bytes, path: Path, environment: Mapping[str, str]) -> Loaded:
    errors = ConfigErrors(path)
    converter = Converter(errors, environment)
    try:
        root, syntax_faults = parse(data)
        config = converter.convert(root, Config, ())
    except SyntaxFault as fault:
        syntax_faults, converter.whole = [fault], False
    for each in syntax_faults:
        errors.add((), each.cause, each.position)
    if converter.whole and config is not None:
        errors.ignore_consequences()
        check(config, errors)
    errors.raise_any()
    return Loaded(config, path, data, errors, environment)
