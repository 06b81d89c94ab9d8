"""The self-contained report.html of a run and of a comparison. Their layout is in templates/."""
