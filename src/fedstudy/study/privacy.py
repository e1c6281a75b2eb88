"""[privacy]."""

from fedstudy.settings import Settings


class Privacy(Settings):
    secure_sum: bool = False
