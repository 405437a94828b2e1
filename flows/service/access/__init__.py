"""Who may do what: the rules for principals, approval decisions and the audit trail."""
