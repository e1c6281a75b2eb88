import nvflare.client as flare
from task import STUDY, Network, save, train

flare.init()
site = int(flare.get_site_name().removeprefix("site-")) - 1
while flare.is_running():
    received = flare.receive()
    weights, rows = received.params, 1
    repeat, round_ = divmod(received.current_round, STUDY["rounds"])
    if round_ == 0:
        if repeat > 0 and site == 0:
            save(weights, repeat - 1)
        weights = Network(repeat).state_dict()
    if repeat < STUDY["repeats"]:
        weights, rows = train(weights, repeat, round_, site)
    flare.send(flare.FLModel(params=weights, meta={"NUM_STEPS_CURRENT_ROUND": rows}))
