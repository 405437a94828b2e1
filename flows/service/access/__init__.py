"""Who may do what: principals and their tokens, policies, approval decisions, pauses and the audit trail."""
