"""Classify a headroom, and explain it in a paragraph of advice."""

from openset_oracle.scoring.results import Headroom, Result, Step, Verdict

_BELOW_CHANCE_AUROC = 0.45
_NEAR_PERFECT_AUROC = 0.99


def classify_headroom(detector_auroc: float, oracle: Step, representation: Step | None) -> Verdict:
    """Return where the headroom is significant.

    Args:
        detector_auroc: The AUROC of the best detector.
        oracle: The best oracle's gain over that detector.
        representation: The oracle representation's gain over that oracle, if there is one.
    """
    if detector_auroc < _BELOW_CHANCE_AUROC or not oracle.is_significant:
        return "inconclusive"
    return "both" if representation and representation.is_significant else "detector"


def format_advice(headroom: Headroom, best_oracle: Result) -> str:
    """Explain the verdict of `headroom`, whose best oracle has the result `best_oracle`."""
    if headroom.best_oracle.gain_low is None:
        return "Inconclusive: a verdict requires confidence intervals, and the bootstrap is disabled."
    if headroom.best_detector.auroc < _BELOW_CHANCE_AUROC:
        return (
            "Inconclusive: even the best detector is below chance. Check the sign of its scores, or add "
            "other detectors."
        )
    if headroom.verdict == "inconclusive":
        sentences = [_describe_insignificant_gain(headroom.best_detector.auroc)]
    else:
        gain = headroom.best_oracle.gain
        sentences = [
            _describe_verdict(headroom),
            f"The latents support {gain:.3f} more AUROC than the best detector achieves.",
            _describe_generalization(headroom),
            _describe_adaptation(headroom),
        ]
    sentences += [
        _describe_training_size(best_oracle, headroom.half_data),
        _describe_representation(headroom),
    ]
    return " ".join(filter(None, sentences))


def _describe_insignificant_gain(detector_auroc: float) -> str:
    if detector_auroc >= _NEAR_PERFECT_AUROC:
        gap = 1 - detector_auroc
        return f"Little headroom is left: the best detector is within {gap:.3f} of a perfect AUROC."
    return (
        "Inconclusive: no oracle is significantly better than the best detector. A fitted oracle gives a "
        "lower bound on the achievable AUROC, not an upper bound, so this does not show that the "
        "representation is poor."
    )


def _describe_verdict(headroom: Headroom) -> str:
    oracle, representation = headroom.best_oracle, headroom.best_on_oracle_representation
    if representation is None:
        return "There is headroom in the detector."
    if headroom.verdict == "detector":
        return "Work on the detector."
    sentence = "There is headroom in both the detector and the representation"
    if _is_interval_above(oracle, representation):
        return f"{sentence}, and more in the detector."
    if _is_interval_above(representation, oracle):
        return f"{sentence}, and more in the representation."
    return f"{sentence}."


def _is_interval_above(step: Step, other: Step) -> bool:
    return step.gain_low is not None and other.gain_high is not None and step.gain_low > other.gain_high


def _describe_generalization(headroom: Headroom) -> str:
    caveat = "A fixed detector may not reach that"
    held_out_classes = "unknown classes that the oracle was not trained on"
    if headroom.held_out is None or headroom.carried_over is None:
        return f"{caveat}: the oracle was trained on the unknown classes."
    if not headroom.held_out.is_significant:
        return f"{caveat}: no significant gain carries over to {held_out_classes}."
    return f"{caveat}, but {headroom.carried_over:.0%} of the gain carries over to {held_out_classes}."


def _describe_adaptation(headroom: Headroom) -> str:
    adaptive, oracle_gain = headroom.adaptive, headroom.best_oracle.gain
    if adaptive is None or adaptive.gain is None or not oracle_gain:
        return ""
    if not adaptive.is_significant:
        return "Adapting on the unlabelled test rows gives no significant gain."
    fraction = min(1, adaptive.gain / oracle_gain)
    return f"Adapting on the unlabelled test rows recovers {fraction:.0%} of the headroom."


def _describe_training_size(oracle: Result, half_data: Step | None) -> str:
    sentence = f"The oracle was trained on {oracle.oracle_rows:,} rows"
    if oracle.cross_fitted:
        sentence += ", cross-fitted"
    if half_data is None:
        return f"{sentence}."
    if half_data.is_significant:
        return f"{sentence}, and is still improving: half of them give {half_data.gain:.3f} less."
    return f"{sentence}, and is not significantly better than with half of them."


def _describe_representation(headroom: Headroom) -> str:
    representation = headroom.best_on_oracle_representation
    if representation is None:
        return (
            "To assess the representation too, pass as --oracle-rep a store of these rows from an encoder "
            "that was also trained on the unknown classes."
        )
    if representation.is_significant:
        return f"An encoder trained on all classes adds {representation.gain:.3f}."
    if headroom.best_oracle.is_significant:
        return "Training the encoder on all classes gives no significant gain."
    return ""
