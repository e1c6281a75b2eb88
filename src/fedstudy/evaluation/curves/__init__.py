"""The cohort's Kaplan-Meier and cumulative incidence curves, and log-rank tests."""
