"""Cox regression, and the baseline hazard that turns any model's relative hazards into risks."""
