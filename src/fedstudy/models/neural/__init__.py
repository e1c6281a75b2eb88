"""Networks for tables, and the trainers of networks."""
