"""What users run: each workflow is a straight line through the layers below."""
