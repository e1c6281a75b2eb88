"""[privacy]."""

from fedstudy.models.privacy import DifferentialPrivacy
from fedstudy.settings import Settings


class Privacy(Settings):
    secure_sum: bool = False
    dp: DifferentialPrivacy | None = None
