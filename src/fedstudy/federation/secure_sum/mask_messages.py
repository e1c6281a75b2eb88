"""What the coordinator and a site say to each other in a secure sum."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from fedstudy.arrays import Array
from fedstudy.federation.wire import Message

Hex = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Greet(Message):
    """Asks a site for its public key and a new random number."""


class Greeting(Message):
    key: Hex
    nonce: Hex


class Mask(Message):
    """Asks for a task's sums, masked. A site is told each greeting once, and keeps them in the order that they came."""

    task: Array  # its bytes
    attempt: int
    nonce: Hex  # of the site's own greeting
    told: int  # how many greetings it has been told since
    greetings: dict[str, Greeting]  # any further ones
    among: int  # has a bit for each greeting, the first lowest, which is set if that site is in this sum


class Masked(Message):
    """A site's numbers in the order of their names, and then a zero that shows whether the masks have cancelled."""

    shapes: dict[str, tuple[NonNegativeInt, ...]]
    low: Array  # [limb, number]: 32 bits of each limb
    high: Array  # [limb, number]: the other 16
