"""What is trained, and the one training loop."""
