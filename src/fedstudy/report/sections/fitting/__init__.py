"""The sections that say how the models were fitted, and what they learnt."""
