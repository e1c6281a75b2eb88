from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from task import train

app = ClientApp()


@app.train()
def train_round(message, context):
    config, weights = message.content["config"], message.content["arrays"].to_torch_state_dict()
    weights, rows = train(weights, config["repeat"], config["server-round"] - 1, context.node_config["partition-id"])
    reply = RecordDict({"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": rows})})
    return Message(reply, reply_to=message)
