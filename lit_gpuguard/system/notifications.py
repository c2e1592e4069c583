"""Messages through Apprise. A URL holds a token or a password, so nothing here prints one, or lets Apprise log one."""

from __future__ import annotations

import functools
import logging
import re
from typing import Any

from lit_gpuguard.errors import SettingError


@functools.cache
def check(setting: str, urls: tuple[str, ...]) -> None:
    """Raise if Apprise is missing or cannot use one of the URLs. Nothing is sent."""
    _load(setting, urls)


def send(urls: tuple[str, ...], title: str, body: str) -> list[str]:
    """Send to each service, and return the names of those that did not take the message."""
    failed = []
    for services in _load("notify", urls):
        service = services[0]
        name = str(service.service_name)
        if service.overflow_mode == "upstream":  # Apprise's default leaves a long message for the service to refuse
            service.overflow_mode = "split"
        escape = _escape_for_discord if name == "Discord" else str
        # As "text", it is escaped for services that read HTML.
        if not services.notify(title=escape(title), body=escape(body), notify_type="failure", body_format="text"):
            failed.append(name)
    return failed


def _escape_for_discord(text: str) -> str:
    """It reads all text as Markdown, so ``__getitem__`` would lose its underscores."""
    return re.sub(r"([\\*_~`|>#@\[])", r"\\\1", text)


def _load(setting: str, urls: tuple[str, ...]) -> list[Any]:
    try:
        import apprise
    except ImportError as error:
        raise SettingError(
            f"{setting} needs Apprise. Install the extra: pip install 'lit-gpuguard[notify]'."
        ) from error
    logger = logging.getLogger("apprise")
    was_disabled, logger.disabled = logger.disabled, True
    loaded = []
    try:
        for number, url in enumerate(urls, 1):
            loaded.append(apprise.Apprise())
            if not loaded[-1].add(url):
                raise SettingError(
                    f"URL {number} of {setting} is not one that Apprise can use. It is not shown, since it may hold a "
                    "secret. Write it like 'ntfy://my-topic' or 'slack://TokenA/TokenB/TokenC'."
                )
    finally:
        logger.disabled = was_disabled
    return loaded
