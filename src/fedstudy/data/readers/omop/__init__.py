"""The OMOP Common Data Model, versions 5.3 and 5.4: its tables, and a cohort that is made from them."""
