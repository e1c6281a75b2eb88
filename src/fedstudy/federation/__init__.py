"""The boundary between the coordinator and the sites."""
