"""Sites that hold only a few numbers, and mask them as real ones do."""

from typing import ClassVar

from fedstudy.federation.coordinator import Coordinator, read_reply
from fedstudy.federation.failure import Failure, RefusedError
from fedstudy.federation.secure_sum import Greet, Mask, Masker
from fedstudy.federation.task import Sums, Task
from fedstudy.federation.wire import decode, encode


class Give(Task[Sums]):
    release: ClassVar = "sum"

    def run(self, site):
        raise NotImplementedError


class Party:
    def __init__(self, name, values, names, limbs):
        self.name, self.names, self.limbs = name, names, limbs
        self.sums = values if isinstance(values, dict) else {"x": values}
        self.masker, self.asked, self.sent = Masker(), [], []

    def __call__(self, content):
        self.asked.append(len(content))
        request = decode(content, [Greet, Mask])
        if isinstance(request, Greet):
            return encode(self.masker.greet())
        try:
            self.masker.admit(self.name, request, self.names, 3)
            self.sent.append(self.masker.mask(self.name, request, self.sums, self.limbs))
        except RefusedError as error:
            return encode(Failure(code=error.code))
        return encode(self.sent[-1])


class Wired(Coordinator):
    def __init__(self, values, limbs=4):
        super().__init__(secure_sum=True)
        names = [f"site{at}" for at in range(len(values))]
        self.sites = {name: Party(name, own, names, limbs) for name, own in zip(names, values, strict=True)}

    def _exchange(self, requests, kind):
        return ((site, read_reply(site, self.sites[site](encode(one)), kind)) for site, one in requests.items())

    def of(self, sites=None):
        """The total over these sites, or over all."""
        return self.total(dict.fromkeys(sites or self.sites, Give()))


def integers(reply):
    """A masked reply's numbers in Python's integers."""
    limbs = reply.low.astype(object) + (reply.high.astype(object) << 32)
    return sum(limb << (48 * at) for at, limb in enumerate(limbs))
