"""The gate's rules and thresholds, as pure functions of evaluation results."""
