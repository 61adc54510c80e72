"""Load the images, the outliers and the unknown sets of training runs."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from openset_oracle.common.errors import prefix_errors
from openset_oracle.common.progress import ProgressReporter
from openset_oracle.datasets.built_in import MissingCallback
from openset_oracle.datasets.images import ArrayDataset, convert_channels
from openset_oracle.datasets.outliers import OutlierPool, make_outlier_pool
from openset_oracle.datasets.preprocessing import Preprocessing
from openset_oracle.datasets.sources import load_images
from openset_oracle.featurestore.classes import parse_dataset_reference


class DatasetLoader:
    """Caches the last data set, outlier pool and unknown sets, which consecutive runs of a study share.

    The parameters are those of `load_images`.
    """

    def __init__(
        self,
        data_dir: Path | None,
        scratch_directory: Path,
        reporter: ProgressReporter,
        on_missing: MissingCallback | None = None,
    ) -> None:
        self._reporter = reporter
        self._load = partial(
            load_images,
            data_dir=data_dir,
            scratch_directory=scratch_directory,
            reporter=reporter,
            on_missing=on_missing,
        )
        self.load_dataset = lru_cache(1)(self._load_dataset)
        self.load_outlier_pool = lru_cache(1)(self._load_outlier_pool)
        self.load_unknown_sets = lru_cache(1)(self._load_unknown_sets)

    def _load_dataset(self, name: str, side: int | None) -> ArrayDataset:
        return self._load(name, side=side)

    def load_unknown_set(
        self, name: str, side: int, channel_count: int, preprocessing: Preprocessing
    ) -> ArrayDataset:
        """Load the data set `name` for a model with the given `side`, `channel_count` and `preprocessing`."""
        images = self._load(name, side=side, require_classes=False, trained=preprocessing)
        # Digests and fingerprints are compared with the run's, so they must be of converted pixels.
        return replace(images, pixels=convert_channels(images.pixels, channel_count))

    def _load_unknown_sets(
        self, names: tuple[str, ...], dataset_name: str, side: int | None
    ) -> list[ArrayDataset]:
        dataset = self.load_dataset(dataset_name, side)
        _, image_size, _, channel_count = dataset.pixels.shape
        with prefix_errors("unknown"):
            return [
                self.load_unknown_set(name, image_size, channel_count, dataset.preprocessing)
                for name in names
            ]

    def _load_outlier_pool(self, outliers: str, dataset_name: str, side: int | None) -> OutlierPool:
        source_name, selection = parse_dataset_reference(outliers)
        dataset = self.load_dataset(dataset_name, side)
        with prefix_errors("the outliers"):
            if source_name == dataset_name:
                return make_outlier_pool(dataset, selection, dataset, self._reporter)
            source = self._load(
                source_name,
                side=dataset.pixels.shape[1],
                require_classes=False,
                selected_classes=selection,
                trained=dataset.preprocessing,
            )
            # A directory was read for the selected classes only, which renumbers them.
            is_filtered = selection is not None and not source.is_built_in
            return make_outlier_pool(
                source, source.classes if is_filtered else selection, dataset, self._reporter
            )
