"""Reading and judging a table of decisions, without torch. Begin with `decisions.audit`."""
