"""Carries opaque bytes between a hub and real hospitals, over NVIDIA FLARE with mutual TLS.

    run -- hub's FLARE process == TLS == site's FLARE process -- `serve_site` and its handler

FLARE runs no jobs here. Its two long-lived processes only relay, so a site can refuse all that FLARE could be told to
do. Importing this package does not import FLARE.
"""

from fedstudy.transport.certificates import HubName, hub_of
from fedstudy.transport.child import require_flare
from fedstudy.transport.folders import Hub, Kit, read_hub, read_kit
from fedstudy.transport.hub_process import HubStatus, serve_hub, status
from fedstudy.transport.link import HUB, Link, OnWait, connect, online
from fedstudy.transport.posting import post
from fedstudy.transport.provision import DEFAULT_PORT, add, init, renew
from fedstudy.transport.site_process import Notice, serve_site

__all__ = [
    "DEFAULT_PORT",
    "HUB",
    "Hub",
    "HubName",
    "HubStatus",
    "Kit",
    "Link",
    "Notice",
    "OnWait",
    "add",
    "connect",
    "hub_of",
    "init",
    "online",
    "post",
    "read_hub",
    "read_kit",
    "renew",
    "require_flare",
    "serve_hub",
    "serve_site",
    "status",
]
