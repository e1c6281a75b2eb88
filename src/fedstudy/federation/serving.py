"""A site that answers requests."""

from fedstudy.federation.site import Receipt as Receipt  # MOVED
from fedstudy.federation.site import Site
from fedstudy.federation.site import Terms as Terms
from fedstudy.federation.site import failure_of as failure_of

ServingSite = Site
