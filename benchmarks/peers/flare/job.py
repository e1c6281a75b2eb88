from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv
from task import STUDY, Network

# One job holds every repeat, so that the simulator starts once. A last round delivers the last repeat's model.
rounds = STUDY["repeats"] * STUDY["rounds"] + 1
recipe = FedAvgRecipe(model=Network(), min_clients=STUDY["sites"], num_rounds=rounds, train_script="client.py")
# By default a client sleeps for 2 seconds after each round.
recipe.add_server_config({"server": {"task_request_interval": 0.01}})
recipe.execute(SimEnv(num_clients=STUDY["sites"], workspace_root="workspace"))
