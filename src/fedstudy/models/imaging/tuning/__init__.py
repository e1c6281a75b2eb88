"""Ways to fine-tune a network for images."""
