"""Thresholds for inferring rules from a sample, and the number format of draft comments."""

MIN_SAMPLE_COUNT = 30  # from fewer values, little but the type is inferred
MIN_BLOCKING_COUNT = 100  # values needed to infer a rule that quarantines
MAX_OUTLIER_RATIO = 0.002  # up to this fraction of the values are treated as errors, not as normal data


def format_rounded_number(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number + 0:.4g}"
