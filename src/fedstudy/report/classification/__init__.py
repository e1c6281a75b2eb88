"""The sections, figures and sentences that only a study of classes has."""
