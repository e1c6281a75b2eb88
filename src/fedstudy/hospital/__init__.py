"""A real site: its approvals, its policy and its audit log, all kept in its kit."""
