"""From a source's records to a site's cohort and its splits."""
