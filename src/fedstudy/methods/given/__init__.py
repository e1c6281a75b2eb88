"""The method `given`, which tests a model that exists, as it is or after updating it."""
