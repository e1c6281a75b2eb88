"""`fedstudy harmonise` matches a hospital's columns and codes to the study's."""
