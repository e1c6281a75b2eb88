"""Carries opaque bytes between a hub and real hospitals, over NVIDIA FLARE with mutual TLS.

    run -- hub's FLARE process == TLS == site's FLARE process -- `serve_site` and its handler

FLARE runs no jobs here. Its two long-lived processes only relay, so a site can refuse all that FLARE could be told to
do. Importing this package does not import FLARE.
"""

from fedstudy.transport.certificates import HubName, hub_of, kit_certificate
from fedstudy.transport.child import require_flare
from fedstudy.transport.enrolment.papers import SiteCertificate, SiteRequest
from fedstudy.transport.enrolment.site_keys import install, key_for, request
from fedstudy.transport.folders import Hub, Kit, read_hub, read_kit
from fedstudy.transport.hub_process import HubStatus, SiteStatus, serve_hub, status
from fedstudy.transport.link import HUB, Link, OnWait, connect, online
from fedstudy.transport.posting import post
from fedstudy.transport.provision import DEFAULT_PORT, add, init, remove, renew, require_free, sign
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
    "SiteCertificate",
    "SiteRequest",
    "SiteStatus",
    "add",
    "connect",
    "hub_of",
    "init",
    "install",
    "key_for",
    "kit_certificate",
    "online",
    "post",
    "read_hub",
    "read_kit",
    "remove",
    "renew",
    "request",
    "require_flare",
    "require_free",
    "serve_hub",
    "serve_site",
    "sign",
    "status",
]
