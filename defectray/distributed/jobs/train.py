"""The `train` job: split by part, fit, calibrate, test and save."""

import hashlib
from dataclasses import replace

from defectray import storage
from defectray.core.errors import InputError
from defectray.core.hashing import compute_fingerprint
from defectray.core.progress import log
from defectray.core.version import VERSION
from defectray.data.metadata import get_content_key
from defectray.data.parsed_dataset import ParsedDataset
from defectray.data.sample import FROM_MASK, Sample, get_class_names
from defectray.data.sampling import shuffle_samples
from defectray.data.validation import require_good, require_usable
from defectray.distributed.jobs.calibration import calibrate_and_test
from defectray.distributed.jobs.dataset_scan import map_samples, split_sources
from defectray.distributed.jobs.inherited_splits import drop_biased_scores, inherit_splits
from defectray.distributed.resources import plan_training_workers
from defectray.distributed.session import ray_session
from defectray.distributed.train.fitting import TrainingRun, fit_artifact
from defectray.distributed.train.provenance import add_initial_training_split, build_options_record, build_provenance
from defectray.inference.artifact import MANIFEST_FILE, ModelPackage, load_package, save_package
from defectray.models.pretrained import read_pretrained_weights
from defectray.training.config import TrainingConfig, resolve_config
from defectray.training.model_selection import check_requirements, choose_architecture, select_training_samples
from defectray.training.region_labels import restrict_to_region
from defectray.training.request import AUTO, TrainingRequest
from defectray.training.warm_start import inherit_request, resolve_warm_start_config

_CHECKPOINT_DIRECTORY = "_checkpoints"


def run_training(
    datasets: list[ParsedDataset], output_directory: str, request: TrainingRequest, initial: ModelPackage | None = None
) -> ModelPackage:
    """Train and save a model, from the weights of `initial` if it is given.

    If `output_directory` has the result or checkpoints of the same call, reuse them.
    """
    if initial:
        request = inherit_request(request, initial)
    _check_before_starting_ray(datasets, request, initial)
    has_manifest = storage.is_file(storage.join(output_directory, MANIFEST_FILE))
    package = load_package(output_directory) if has_manifest else None
    checkpoint_directory = storage.join(output_directory, _CHECKPOINT_DIRECTORY)

    with ray_session():
        samples, metadata = split_sources(datasets, request.seed)
        if initial:
            samples = inherit_splits(samples, metadata, initial, request.seed)
        if request.region_of_interest:
            samples, metadata = restrict_to_region(samples, metadata, request.region_of_interest, map_samples)
        samples = shuffle_samples(samples, metadata, request.seed)
        real_samples = [sample for sample in samples if sample.split == "train" and not sample.synthetic]
        architecture = _resolve_architecture(request, real_samples, "The training split")
        if any(sample.is_good for sample in real_samples):
            require_good([sample for sample in samples if sample.split == "val"], "The validation split has")
        training_samples = select_training_samples(samples, architecture, request.balance)
        config = _resolve_config(architecture, request, training_samples, initial)
        if package:  # a finished model is recognized even if the cluster has since gained or lost its GPUs
            use_gpu = package.provenance["options"].get("recipe") == "gpu"  # formats 1 and 2 have no recipe
        else:
            workers = plan_training_workers(request.worker_count, request.device, config.network_count)
            use_gpu = workers.use_gpu
        config = _resolve_config(architecture, request, training_samples, initial, use_gpu)
        content = [get_content_key(sample, metadata[sample.image]) for sample in samples]
        pretrained_weights = _read_backbone_weights(config, request)
        weight_digests = [hashlib.sha256(weights).hexdigest() for weights in pretrained_weights.values()]
        fingerprint = compute_fingerprint(content, build_options_record(config), weight_digests, VERSION)

        if package is None:
            log.info(f"Training {architecture} with the {config.recipe_name} recipe")
            marker_location = storage.join(checkpoint_directory, "started")
            storage.write(marker_location, b"")  # an unwritable --out fails before training
            run = TrainingRun(fingerprint, marker_location, workers)
            fit = fit_artifact(training_samples, metadata, config, pretrained_weights, run, initial)
            if initial:
                unbiased_scores = drop_biased_scores(fit.out_of_fold_scores, samples, metadata, initial)
                fit = replace(fit, out_of_fold_scores=unbiased_scores)
            package = calibrate_and_test(
                fit.artifact,
                samples,
                request.false_reject_rate,
                fit.out_of_fold_scores,
                review_rate=request.review_rate,
                report_directory=output_directory,
            )
            provenance = build_provenance(fingerprint, config, fit, samples, metadata)
            if initial:
                provenance = add_initial_training_split(provenance, initial.provenance)
            package = replace(package, provenance=provenance, fold_weights=fit.fold_weights)
            save_package(package, output_directory)
        elif not _is_result_of_request(package, fingerprint, request):
            raise InputError(
                f"{output_directory} holds a model from other data or options. Choose another --out, or delete it."
            )
    storage.remove_directory(checkpoint_directory)
    return package


def _is_result_of_request(package: ModelPackage, fingerprint: str, request: TrainingRequest) -> bool:
    calibration = package.calibration
    has_same_rates = (calibration.false_reject_rate, calibration.review_rate) == (
        request.false_reject_rate,
        request.review_rate,
    )
    return package.provenance["run"] == fingerprint and has_same_rates


def _check_before_starting_ray(
    datasets: list[ParsedDataset], request: TrainingRequest, initial: ModelPackage | None
) -> None:
    """Fail fast on unusable data, settings or weights. Labels that come from masks are not known yet."""
    for dataset in datasets:
        dataset.requires_good &= request.architecture == AUTO  # a named architecture has its own requirements
        require_usable(dataset, needs_classes=False)
    samples = [sample for dataset in datasets for sample in dataset.samples]
    candidates = [sample for sample in samples if sample.split in ("", "train") and not sample.synthetic]
    if not candidates:
        raise InputError("The data has no real training image. Set the split of some to train, or pass --ignore-split.")
    if FROM_MASK in get_class_names(candidates):
        return
    subject = "The training split" if any(sample.split for sample in samples) else "The data"
    config = _resolve_config(_resolve_architecture(request, candidates, subject), request, candidates, initial)
    _read_backbone_weights(config, request)


def _resolve_architecture(request: TrainingRequest, samples: list[Sample], subject: str) -> str:
    architecture = choose_architecture(samples) if request.architecture == AUTO else request.architecture
    check_requirements(architecture, samples, subject)
    return architecture


def _resolve_config(
    architecture: str,
    request: TrainingRequest,
    samples: list[Sample],
    initial: ModelPackage | None,
    use_gpu: bool = False,
) -> TrainingConfig:
    if initial:
        return resolve_warm_start_config(request, samples, initial.artifact)
    return resolve_config(architecture, request, samples, use_gpu)


def _read_backbone_weights(config: TrainingConfig, request: TrainingRequest) -> dict[str, bytes]:
    if config.initial_model_id:
        return {}
    return {name: read_pretrained_weights(name, request.weights_directory) for name in config.list_backbones()}
