from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from task import STUDY, Network, save

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=STUDY["sites"], min_available_nodes=STUDY["sites"])
    for repeat in range(STUDY["repeats"]):
        start = ArrayRecord(Network(repeat).state_dict())
        result = strategy.start(grid, start, STUDY["rounds"], train_config=ConfigRecord({"repeat": repeat}))
        save(result.arrays.to_torch_state_dict(), repeat)
