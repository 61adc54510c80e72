"""The table of detectors and oracles.

An entry gives a method its name, its settings, its line in `oracle score --list`, its row in the docs,
`oracle predict`, and the checks that the tests run on every method. `method.py` documents the fields.
"""

from openset_oracle.detectors import (
    activation_shaping,
    gaussian,
    geometry,
    isolation,
    neighbors,
    openmax,
    outputs,
)
from openset_oracle.detectors.method import Detector, HeldOutOracle, Method, Oracle
from openset_oracle.detectors.oracles import forest, linear, mlp
from openset_oracle.detectors.requirements import Input

_ORACLE_PAPER = "Garrepalli et al., oracle paper"
_PERCENTILE_HINT = "A percentile ranges from 0 to 100."

METHODS: dict[str, Method] = {
    "entropy": Detector(
        score=outputs.score_entropy,
        summary="-sum(p log p), of the softmax, or of the sigmoids of a one-vs-rest encoder.",
        requires=(Input.LOGITS,),
        source=_ORACLE_PAPER,
    ),
    "max-softmax": Detector(
        score=outputs.score_max_softmax,
        summary="Minus the largest softmax probability.",
        requires=(Input.LOGITS,),
        source="Hendrycks and Gimpel, 2017",
        uses_softmax=True,
    ),
    "max-sigmoid": Detector(
        score=outputs.score_max_logit,
        summary="Minus the largest sigmoid of a logit.",
        requires=(Input.LOGITS,),
        source=_ORACLE_PAPER,
    ),
    "max-logit": Detector(
        score=outputs.score_max_logit,
        summary="Minus the largest logit.",
        requires=(Input.LOGITS,),
        source=_ORACLE_PAPER,
    ),
    "reconstruction": Detector(
        score=outputs.score_reconstruction,
        summary="The decoder's mean squared error.",
        requires=(Input.RECONSTRUCTION_ERROR,),
        source=_ORACLE_PAPER,
    ),
    "iforest": Detector(
        fit=isolation.fit_iforest,
        score=isolation.score_iforest,
        fit_score=isolation.fit_score_iforest,
        summary="The minimum score over one isolation forest for each known class.",
        requires=(Input.KNOWN_ROWS,),
        source="Liu et al., 2008",
    ),
    "lof": Detector(
        fit=neighbors.fit_lof,
        score=neighbors.score_lof,
        summary="The local outlier factor among all known rows, with exact neighbors.",
        requires=(Input.KNOWN_ROWS,),
        source="Breunig et al., 2000",
        reference_copies=2,
        neighbor_count_setting="k",
        fit_progress_fraction=0.6,
    ),
    "energy": Detector(
        score=outputs.score_energy,
        summary="-T log sum exp(logits / T).",
        requires=(Input.LOGITS,),
        source="Liu et al., 2020",
    ),
    "temperature": Detector(
        fit=outputs.fit_temperature,
        score=outputs.score_temperature,
        summary="max-softmax, at the temperature that minimizes the log loss.",
        requires=(Input.LOGITS, Input.LABELLED_KNOWN_ROWS),
        source="Guo et al., 2017",
        default_reference="val",
        uses_softmax=True,
    ),
    "gen": Detector(
        score=outputs.score_gen,
        summary="The sum of (p (1 - p))^gamma over the m largest probabilities.",
        requires=(Input.LOGITS,),
        source="Liu et al., 2023",
        uses_softmax=True,
    ),
    "kl-matching": Detector(
        fit=outputs.fit_kl_matching,
        score=outputs.score_kl_matching,
        summary="The minimum KL divergence from p to a predicted class's mean p.",
        requires=(Input.LOGITS, Input.KNOWN_ROWS),
        source="Hendrycks et al., 2022",
        default_reference="val",
        uses_softmax=True,
    ),
    "openmax": Detector(
        fit=openmax.fit_openmax,
        score=openmax.score_openmax,
        summary="An unknown logit, from Weibull tails of distances to classes' mean logits.",
        requires=(Input.LOGITS, Input.LABELLED_KNOWN_ROWS),
        source="Bendale and Boult, 2016",
    ),
    "mahalanobis": Detector(
        fit=gaussian.fit_mahalanobis,
        score=gaussian.score_mahalanobis,
        summary="The minimum squared distance to a class mean, under the pooled covariance.",
        requires=(Input.KNOWN_ROWS,),
        source="Lee et al., 2018",
        has_square_matrices=True,
    ),
    "relative-mahalanobis": Detector(
        fit=gaussian.fit_relative_mahalanobis,
        score=gaussian.score_relative_mahalanobis,
        summary="mahalanobis, minus the squared distance under one Gaussian.",
        requires=(Input.LABELLED_KNOWN_ROWS,),
        source="Ren et al., 2021",
        has_square_matrices=True,
    ),
    "knn": Detector(
        fit=neighbors.fit_knn,
        score=neighbors.score_knn,
        summary="The distance to the k-th nearest known row, at unit norm.",
        requires=(Input.KNOWN_ROWS,),
        source="Sun et al., 2022",
        reference_copies=2,
        neighbor_count_setting="k",
    ),
    "nnguide": Detector(
        fit=neighbors.fit_nnguide,
        score=neighbors.score_nnguide,
        summary="Minus the energy, times the mean of the k largest energy-weighted cosines.",
        requires=(Input.LOGITS, Input.KNOWN_ROWS),
        source="Park et al., 2023",
        reference_copies=2,
        neighbor_count_setting="k",
    ),
    "vim": Detector(
        fit=gaussian.fit_vim,
        score=gaussian.score_vim,
        summary="The scaled residual outside the top d directions, minus the energy.",
        requires=(Input.HEAD, Input.KNOWN_ROWS),
        source="Wang et al., 2022",
        has_square_matrices=True,
    ),
    "react": Detector(
        fit=activation_shaping.fit_react,
        score=activation_shaping.score_react,
        summary="Minus the energy, with latents clipped at a percentile of the known ones.",
        requires=(Input.HEAD, Input.KNOWN_ROWS),
        source="Sun et al., 2021",
        constant_score_hint=_PERCENTILE_HINT,
    ),
    "ash": Detector(
        score=activation_shaping.score_ash,
        summary="Minus the energy, with each row pruned to its largest values.",
        requires=(Input.HEAD, Input.NONNEGATIVE_LATENTS),
        source="Djurisic et al., 2023",
        constant_score_hint=_PERCENTILE_HINT,
    ),
    "scale": Detector(
        score=activation_shaping.score_scale,
        summary="Minus the energy, with each row scaled by exp(its sum / its top sum).",
        requires=(Input.HEAD, Input.NONNEGATIVE_LATENTS),
        source="Xu et al., 2024",
        constant_score_hint=_PERCENTILE_HINT,
    ),
    "dice": Detector(
        fit=activation_shaping.fit_dice,
        score=activation_shaping.score_dice,
        summary="Minus the energy, with the weights that contribute least set to 0.",
        requires=(Input.HEAD, Input.KNOWN_ROWS),
        source="Sun and Li, 2022",
        constant_score_hint=_PERCENTILE_HINT,
    ),
    "she": Detector(
        fit=geometry.fit_she,
        score=geometry.score_she,
        summary="Minus the dot product with the predicted class's mean.",
        requires=(Input.LOGITS, Input.LABELLED_KNOWN_ROWS),
        source="Zhang et al., 2023",
    ),
    "fdbd": Detector(
        fit=geometry.fit_fdbd,
        score=geometry.score_fdbd,
        summary="Minus the mean distance to the boundaries, over that to the known mean.",
        requires=(Input.HEAD, Input.KNOWN_ROWS),
        source="Liu and Qin, 2024",
    ),
    "nci": Detector(
        fit=geometry.fit_nci,
        score=geometry.score_nci,
        summary="Minus the centered row's alignment with its class's weights, and its L1 norm.",
        requires=(Input.HEAD, Input.KNOWN_ROWS),
        source="Liu and Qin, 2025",
    ),
    "centre": Detector(
        fit=geometry.fit_center,
        score=geometry.score_center,
        summary="The distance to the mean of the known rows.",
        requires=(Input.KNOWN_ROWS,),
        source="Ruff et al., 2018",
    ),
    "norm": Detector(
        score=geometry.score_norm,
        summary="The distance from the origin, for encoders trained with hsc.",
        requires=(Input.LATENTS,),
        source="Ruff et al., 2020",
    ),
    "oracle-binary": Oracle(
        fit=forest.fit_binary_forest,
        score=forest.score_forest,
        fit_score=forest.fit_score_binary_forest,
        summary="A random forest that classifies rows as known or unknown.",
        source=_ORACLE_PAPER,
        held_out_model="forest",
    ),
    "oracle-multiclass": Oracle(
        fit=forest.fit_multiclass_forest,
        score=forest.score_forest,
        fit_score=forest.fit_score_multiclass_forest,
        summary="A random forest over the known classes and one class for all unknowns.",
        source=_ORACLE_PAPER,
        held_out_model="forest",
    ),
    "oracle-linear": Oracle(
        fit=linear.fit_linear,
        score=linear.score_linear,
        summary="Logistic regression of unknown against known, on standardized latents.",
        source="this project",
        held_out_model="linear",
        has_square_matrices=True,
    ),
    "oracle-mlp": Oracle(
        fit=mlp.fit_mlp,
        score=mlp.score_mlp,
        summary="One hidden layer over the known classes and unknown, with early stopping.",
        source="this project",
        held_out_model="mlp",
        is_single_threaded=True,
    ),
    "oracle-held-out": HeldOutOracle(
        models={
            "forest": ("oracle-binary", {"trees": 250}),
            "linear": ("oracle-linear", {}),
            "mlp": ("oracle-mlp", {}),
        },
        default_model="forest",
        summary="An oracle that is tested on unknown classes that it was not trained on.",
        requires=(Input.KNOWN_ROWS, Input.TWO_UNKNOWN_CLASSES),
        source="this project",
        reference_copies=2,
    ),
}

GROUPS = {
    # One or two detectors of each family, and oracles with different failure modes.
    "default": (
        *("max-softmax", "max-logit", "mahalanobis", "knn", "vim", "fdbd"),
        *("oracle-binary", "oracle-linear", "oracle-mlp", "oracle-held-out"),
    ),
    "paper": (
        *("entropy", "max-softmax", "max-sigmoid", "max-logit", "reconstruction", "iforest", "lof"),
        *("oracle-binary", "oracle-multiclass"),
    ),
    "all": tuple(METHODS),
}
DEFAULT_GROUP = "default"
