"""The number of this release. It changes whenever a default, a message or any arithmetic does."""

VERSION = "0.2.0"
FIRST = "0.1.0"  # the only release whose messages, approvals and log do not say which wrote them
