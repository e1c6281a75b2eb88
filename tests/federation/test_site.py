from itertools import permutations
from typing import ClassVar

import numpy as np
import pytest
from consortium import Consortium
from studies import write_study

from fedstudy.arrays import State
from fedstudy.federation.failure import SiteError
from fedstudy.federation.in_process import InProcess
from fedstudy.federation.task import Sums, Task
from fedstudy.federation.wire import decode, encode
from fedstudy.methods.own_model import ReleasePredictor


class Give(Task[Sums]):
    release: ClassVar = "sum"

    def run(self, site):
        raise NotImplementedError


def test_totals_are_in_float64_and_site_name_order_whoever_is_asked_first():
    parts = {"a": 2.0**60, "b": 1.0, "c": -(2.0**60), "d": 2.0**30, "e": 1.0}
    replies = {name: encode(Sums(arrays={"x": np.array([part], np.float32)})) for name, part in parts.items()}
    federation = InProcess({name: lambda request, reply=reply: reply for name, reply in replies.items()})
    totals = {federation.total(dict.fromkeys(order, Give()))["x"].item() for order in permutations(parts)}
    assert totals == {2.0**30 + 1}


class GiveBack(Give):
    parts: list[State]
    times: int = 1


def test_each_site_gets_its_own_task_however_little_they_differ():
    def wire(request):
        task = decode(request, [GiveBack])
        return encode(Sums(arrays={"x": task.times * sum(part["x"] for part in task.parts)}))

    one, ten = {"x": np.ones(1)}, {"x": np.full(1, 10.0)}
    each = [([one], 1), ([one], 1), ([one], 100), ([ten], 100), ([ten, ten], 100)]
    tasks = {f"site {at}": GiveBack(parts=parts, times=times) for at, (parts, times) in enumerate(each)}
    assert InProcess(dict.fromkeys(tasks, wire)).total(tasks)["x"].tolist() == [3_102]


def test_an_errors_text_stays_at_the_site(tmp_path):
    sites, replies = Consortium(write_study(tmp_path)), []
    name = f"recipe {sites.variant.arms['local'].recipe_digest()}, patient P00123"
    sites.tap(lambda site, request, reply: replies.append(reply))
    with pytest.raises(SiteError) as caught:
        sites.federation.ask({"south": ReleasePredictor(arm="local", trials=sites.trials, name=name)})
    assert (caught.value.site, caught.value.code) == ("south", "lost")
    assert "P00123" not in str(caught.value) and b"P00123" not in replies[0]
    assert caught.value.__cause__ is None and caught.value.__context__ is None
    assert "P00123" in (sites.work / "sites" / "south" / "errors.log").read_text()
