"""All that a verdict trusts. It knows nothing of reports."""
