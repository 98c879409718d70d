"""Who can reach a server. Loads no web framework, since start-up asks before that is imported."""

import ipaddress

from sapwood.protocol.settings import ServerSettings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def is_management_private(settings: ServerSettings) -> bool:
    """Whether only this machine, or the holder of a key that clients lack, can manage it."""
    return bool(settings.admin_api_key) or (
        is_loopback(settings.host) and not settings.allow_remote_management
    )
