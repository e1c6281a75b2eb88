"""Secure sums: each site hides its part under masks that cancel only in the total."""

from fedstudy.federation.secure_sum.mask_messages import Greet, Greeting, Hex, Mask, Masked
from fedstudy.federation.secure_sum.masker import Masker, public_key

__all__ = ["LEAST_SITES", "Greet", "Greeting", "Hex", "Mask", "Masked", "Masker", "public_key"]

LEAST_SITES = 3  # With only two sites, each could subtract its own part from the total and see the other's.
