"""Compare ODIN, Gram and MC dropout with pytorch-ood on one trained network: their AUROC and their time.

Both sides get the same weights, the same batches already on the device, channels-last inputs, and no TF32.
Gram's time includes fitting. Both sides take its normalizers from the same tenth of the train rows.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from pytorch_ood.detector import MCD, ODIN, Gram
from sklearn.metrics import roc_auc_score
from torch import nn

from openset_oracle.common.progress import SILENT
from openset_oracle.datasets.loader import DatasetLoader
from openset_oracle.extraction.trained_run import open_run
from openset_oracle.training import train
from openset_oracle.training.devices import disable_tf32
from openset_oracle.training.features import iter_image_batches
from openset_oracle.training.layer_outputs import resolve_layers
from openset_oracle.training.network_scores.dropout import find_dropout_layers
from openset_oracle.training.network_scores.runs import create_run_classifier
from openset_oracle.training.network_scores.scorer import NetworkScorer
from openset_oracle.training.network_scores.settings import parse_scores


class Workload:
    """A run's model, and batches of up to `row_count` of its train and test images."""

    def __init__(self, run_path, dataset, data_dir, device, row_count):
        store, model = open_run(run_path)
        self.model = model.to(device, memory_format=torch.channels_last)
        images = DatasetLoader(data_dir, Path(tempfile.gettempdir()), SILENT).load_dataset(dataset, None)
        assert images.fingerprint == store.fingerprint
        row_by_id, generator = (
            dict(zip(images.ids.tolist(), range(len(images.ids)), strict=True)),
            np.random.default_rng(0),
        )
        train_rows, test_rows = (
            generator.permutation([row_by_id[row_id] for row_id in store.splits[split].ids.tolist()])[
                :row_count
            ]
            for split in ("train", "test")
        )
        self.is_unknown = ~np.isin(images.labels[test_rows], store.known)

        def load_batches(rows):
            batches = list(iter_image_batches(self.model, images.pixels, rows))
            targets = torch.tensor(np.searchsorted(store.known, images.labels[rows]), device=device)
            return list(zip(batches, targets.split(list(map(len, batches))), strict=True))

        # With the identity permutation, pytorch-ood holds out the first tenth of each class.
        is_held_out = np.zeros(len(train_rows), bool)
        for label in store.known:
            indices = np.flatnonzero(images.labels[train_rows] == label)
            is_held_out[indices[: int(0.1 * len(indices))]] = True
        self.fit_batches = load_batches(train_rows[~is_held_out]), load_batches(train_rows[is_held_out])
        self.test_batches = [batch for batch, _ in load_batches(test_rows)]
        self.peer_fit_batches = [(self.normalize(x), y.cpu()) for x, y in load_batches(train_rows)]
        self.peer_test_batches = list(map(self.normalize, self.test_batches))

    def normalize(self, images):
        return (images - self.model.mean) / self.model.std

    def run_ours(self, text, seed):
        settings = parse_scores(f"{text},seed={seed}" if text.startswith("mc-dropout") else text)
        scorer = NetworkScorer(create_run_classifier(self.model), settings)
        scorer.fit(*self.fit_batches)
        (scores,) = scorer.compute_arrays(lambda _: self.test_batches, self.is_unknown, SILENT).values()
        return scores

    def run_peer(self, text, seed):
        model, ((name, settings),) = self.model, parse_scores(text).items()
        network = nn.Sequential(model.encoder, model.head).eval()
        torch.manual_seed(seed)
        if name == "odin":
            detector = ODIN(network, None, settings["epsilon"], settings["temperature"], model.config.std)
        elif name == "gram":
            stops = [int(layer.split(".")[1]) + 1 for layer in resolve_layers(model, "all", "encoder")]
            layers = [model.encoder[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
            head = nn.Sequential(model.encoder[stops[-1] :], model.head)
            detector = Gram(head, layers, model.config.class_count, list(range(1, settings["orders"] + 1)))
            with mock.patch.object(torch, "randperm", torch.arange):
                detector.to(model.device).fit(self.peer_fit_batches)
        else:
            detector = MCD(network, settings["samples"], "mean" if settings["statistic"] == "mean" else "var")
        return torch.cat([detector.predict(batch) for batch in self.peer_test_batches]).cpu().numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dataset", default="fashion-mnist")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--run", type=Path, help="a softmax run on the data set; by default one is trained")
    parser.add_argument("--network", default="vaze")
    parser.add_argument("--width", type=float, default=0.25)
    parser.add_argument("--rows", type=int, default=3000, help="the number of train rows, and of test rows")
    parser.add_argument("--repeats", type=int, default=3, help="each has another seed of MC dropout")
    parser.add_argument("--only", default="", help="the prefix of the detectors to run")
    parser.add_argument("--cpu-time", action="store_true", help="measure process time, on a busy machine")
    arguments = parser.parse_args()
    get_time = time.process_time if arguments.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as directory:
        run_path = arguments.run or train(
            arguments.dataset,
            Path(directory, "run.h5"),
            settings={"network": arguments.network, "width": arguments.width, "epochs": 2},
            data_dir=arguments.data_dir,
            device=arguments.device,
        )
        workload = Workload(run_path, arguments.dataset, arguments.data_dir, arguments.device, arguments.rows)

    texts = ["odin", "odin:temperature=1,epsilon=0.0028", "gram"]
    if find_dropout_layers(workload.model):
        texts += ["mc-dropout:statistic=mean", "mc-dropout:statistic=variance"]
    print("| Detector | AUROC | pytorch-ood | Seconds | pytorch-ood | Ratio |\n" + "| --- " * 6 + "|")
    for text in (text for text in texts if text.startswith(arguments.only)):
        aurocs, durations = ([], []), ([], [])
        for seed in range(arguments.repeats):
            for side, run in enumerate([workload.run_ours, workload.run_peer]):
                start = get_time()
                with disable_tf32():
                    scores = run(text, seed)
                durations[side].append(get_time() - start)
                aurocs[side].append(roc_auc_score(workload.is_unknown, scores))
        our_seconds, peer_seconds = map(statistics.median, durations)
        cells = [f"{np.mean(values):.4f} ± {np.std(values):.4f}" for values in aurocs]
        cells += [f"{our_seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / our_seconds:.1f}"]
        print(f"| `{text}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
