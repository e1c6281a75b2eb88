"""What can be taken away from a results folder and sent to anyone: a paper, its figures and its models."""
