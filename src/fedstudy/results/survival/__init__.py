"""The result tables that only a study of survival has."""
