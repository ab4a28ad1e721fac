"""Build samples from annotation files, and label the images that have no annotation."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from defectray.core.labels import GOOD
from defectray.data.parsed_dataset import ParsedDataset, ReadOptions
from defectray.data.readers import yolo, yolo_config
from defectray.data.readers.annotation import IGNORE_LABEL, Annotation
from defectray.data.readers.class_directories import find_class_directories
from defectray.data.readers.documents import LABELME, MANIFEST, VOC, YOLO, read_documents
from defectray.data.readers.file_index import FileIndex, ImageIndex
from defectray.data.readers.mask_legend import build_legend
from defectray.data.readers.mask_pairing import MaskPairs
from defectray.data.readers.matching import AnnotationMatches, match_annotations
from defectray.data.readers.path_names import DEFECT_WORDS, build_match_key, get_path_split, is_named_in_path
from defectray.data.readers.split_lists import read_split_lists
from defectray.data.readers.unlisted import Default, UnlistedImages
from defectray.data.sample import FROM_MASK, ClassAnnotation, Sample, is_good_name, normalize_name, parse_split_name
from defectray.data.shapes import BOX, Shape

_IGNORE_LABELS = {IGNORE_LABEL, "ignore", "ignored", "skip", "skipped", "exclude", "excluded"}
_BACKGROUND_LABEL = "_background_"
_WORKFLOW_TAGS = {"checked", "reviewed", "verified", "done", "approved", "annotated", "labeled", "labelled"}


def read_annotated_dataset(
    file_index: FileIndex,
    mask_pairs: MaskPairs,
    document_paths: list[str],
    options: ReadOptions,
    configs: Sequence[yolo_config.YoloConfig] = (),
) -> ParsedDataset | None:
    """Return None if no file in `document_paths` is an annotation. A single one of `configs` selects the images."""
    class_lists = {
        ""
        if len(configs) == 1
        else posixpath.dirname(config.location.removeprefix(f"{file_index.root}/")): config.class_list
        for config in configs
        if config.class_list.names or config.class_list.has_keypoints
    }
    documents = read_documents(file_index, document_paths, class_lists)
    formats = {document.format for document in documents if document.format}
    if not formats:
        return None

    selected_splits = None
    if len(configs) == 1 and YOLO in formats:
        selected_splits = yolo_config.assign_splits(configs[0], file_index, mask_pairs.images)
    if selected_splits is not None:
        selected_directories = {build_match_key(path)[:-1] for path in selected_splits}
        for document in documents:
            if document.format == YOLO and build_match_key(document.path)[:-1] not in selected_directories:
                file_index.mark_unused(document.path, "the YOLO configuration does not select it")
        documents = [
            item for item in documents if not file_index.accounting.is_accounted_for(file_index.resolve_path(item.path))
        ]
    for document in documents:
        labels = (label for annotation in document.annotations for label, _ in annotation.shapes)
        if document.format == YOLO and any(label.startswith(yolo.UNNAMED_CLASS_PREFIX) for label in labels):
            assumption = "No class list names the YOLO classes, so each is a defect named after its index"
            file_index.accounting.add_assumption(assumption, file_index.resolve_path(document.path))
    image_index = ImageIndex(mask_pairs.images)
    matches = match_annotations(file_index, image_index, documents)

    named_masks = {annotation.mask for annotation in matches.annotation_by_image.values()}
    images = [path for path in mask_pairs.images if path not in named_masks]
    if selected_splits is None:
        split_by_image = read_split_lists(file_index, image_index)
    else:
        split_by_image = selected_splits
        for path in set(images) - selected_splits.keys():
            file_index.mark_unused(path, "the YOLO configuration does not select it")
            matches.annotation_by_image.pop(path, None)
        images = [path for path in images if path in selected_splits]

    builder = _SampleBuilder(file_index, mask_pairs, matches, images, split_by_image, options)
    samples = builder.build_annotated_samples()
    samples += builder.build_unannotated_samples(formats, samples, is_selected=selected_splits is not None)
    return ParsedDataset(", ".join(sorted(formats)), samples)


class _SampleBuilder:
    def __init__(
        self,
        file_index: FileIndex,
        mask_pairs: MaskPairs,
        matches: AnnotationMatches,
        images: list[str],
        split_by_image: dict[str, str],
        options: ReadOptions,
    ) -> None:
        self._file_index = file_index
        self._mask_pairs = mask_pairs
        self._matches = matches
        self._images = images
        self._split_by_image = split_by_image
        self._good_label = options.good_label
        annotations = matches.annotation_by_image.values()
        shape_labels = set(filter(self._is_defect, {label for item in annotations for label, _ in item.shapes}))
        tags = set(filter(self._is_defect_tag, {tag for item in annotations for tag in item.tags}))
        # A tag that accompanies the shapes of other classes may be a note, such as the camera or the shift.
        self._doubtful_tags = {
            tag
            for item in annotations
            if any(label in shape_labels for label, _ in item.shapes)
            for tag in item.tags
            if tag in tags - shape_labels and normalize_name(tag) not in DEFECT_WORDS
        }
        self._class_names = {normalize_name(label) for label in shape_labels | (tags - self._doubtful_tags)}
        self._unlisted = UnlistedImages(
            file_index, replace(mask_pairs, images=images), self._class_names, options.unlisted
        )

    def build_annotated_samples(self) -> list[Sample]:
        samples = []
        for path, annotation in self._matches.annotation_by_image.items():
            tag_splits = filter(None, map(parse_split_name, annotation.tags))
            split = annotation.split or next(tag_splits, "") or self._get_split(path)
            sample = Sample(self._file_index.resolve_path(path), "", split=split, annotated_size=annotation.size)
            if not _IGNORE_LABELS.isdisjoint(map(normalize_name, annotation.tags)):
                self._file_index.mark_unused(path, "its annotation flags it as ignored or skipped")
            elif annotation.mask:
                samples.append(self._apply_mask(sample, annotation))
            elif class_annotations := self._build_class_annotations(path, annotation):
                samples.append(sample.with_annotations(class_annotations))
        return samples

    def build_unannotated_samples(self, formats: set[str], samples: list[Sample], is_selected: bool) -> list[Sample]:
        """Label each image by its class directory, or else as `--unlisted` and `formats` imply."""
        for path in self._matches.images_with_corrupt_annotation:
            self._file_index.mark_unused(path, "its annotation is damaged")
        annotated_images = self._matches.annotation_by_image.keys() | self._matches.images_with_corrupt_annotation
        directory_by_image = find_class_directories(self._images, self._good_label, self._file_index)
        label_by_image = {}
        unlisted_images = []
        for path in self._images:
            if path in annotated_images:
                continue
            name = directory_by_image.get(path)
            if name and (normalize_name(name) in self._class_names or is_good_name(name, self._good_label)):
                label_by_image[path] = name
            else:
                unlisted_images.append(path)

        has_good_directory = any(is_good_name(name, self._good_label) for name in set(directory_by_image.values()))
        annotated_directories = set(map(posixpath.dirname, annotated_images))

        def get_default(path: str) -> Default:
            if path in self._mask_pairs.masks_by_image:
                return Default.WARNING
            if has_good_directory or not formats <= {LABELME, VOC, YOLO} or self._matches.has_unmatched_annotation:
                return Default.WARNING
            # YOLO defines an image without a label file as background.
            is_yolo_image = formats == {YOLO} and (is_selected or posixpath.dirname(path) in annotated_directories)
            return Default.GOOD if is_yolo_image else Default.ERROR

        objection = ""
        if MANIFEST in formats and any(is_good_name(sample.label, self._good_label) for sample in samples):
            objection = "the manifest, which lists defect-free images, omits it"
        good_images = self._unlisted.select_good_images(unlisted_images, get_default, "has no annotation", objection)
        return [
            self._mask_pairs.build_sample(path, label, self._file_index, self._get_split(path))
            for path, label in (label_by_image | dict.fromkeys(good_images, GOOD)).items()
        ]

    def _get_split(self, path: str) -> str:
        return self._split_by_image.get(path) or get_path_split(path)

    def _is_defect(self, label: str) -> bool:
        return label not in (IGNORE_LABEL, _BACKGROUND_LABEL) and not is_good_name(label, self._good_label)

    def _is_defect_tag(self, tag: str) -> bool:
        return self._is_defect(tag) and normalize_name(tag) not in _WORKFLOW_TAGS and not parse_split_name(tag)

    def _apply_mask(self, sample: Sample, annotation: Annotation) -> Sample:
        """The legend names the classes. A tag only decides whether the image is defective."""
        legend = build_legend(annotation.mask_legend, self._good_label)
        sample = replace(sample, mask=self._file_index.resolve_path(annotation.mask), mask_legend=legend)
        defect_tags = list(filter(self._is_defect_tag, annotation.tags))
        if not defect_tags:
            good_tags = [tag for tag in annotation.tags if is_good_name(tag, self._good_label)]
            return replace(sample, label=good_tags[0] if good_tags else FROM_MASK)
        class_names = {name for _, name in legend} - {GOOD}
        if len(class_names) > 1:
            return replace(sample, label=FROM_MASK, empty_mask_label=defect_tags[0])
        return replace(sample, label=min(class_names, default=defect_tags[0]))

    def _build_class_annotations(self, path: str, annotation: Annotation) -> list[ClassAnnotation]:
        """Return one entry per class, or none to exclude the image. The first is named in `path`, or is the largest."""
        shapes_by_label: dict[str, list[Shape]] = defaultdict(list)
        for label, shape in annotation.shapes:
            shapes_by_label[label].append(shape)
        defect_tags = list(filter(self._is_defect_tag, annotation.tags))
        labels = list(filter(self._is_defect, shapes_by_label))
        labels = labels or [tag for tag in defect_tags if tag not in self._doubtful_tags]

        def compute_sort_key(label: str) -> tuple[bool, float, str]:
            area = sum(shape.approximate_area for shape in shapes_by_label[label])
            return not is_named_in_path(label, path), -area, label

        if len(labels) > 1:
            labels.sort(key=compute_sort_key)
        if not labels:
            labels = [label for label in (*shapes_by_label, *annotation.tags) if is_good_name(label, self._good_label)]
            if IGNORE_LABEL in shapes_by_label:
                self._file_index.mark_unused(path, "its annotation marks only a region to ignore")
                return []
            doubt = f"it has the tag '{defect_tags[0]}'" if defect_tags else ""
            if (doubt or not labels) and not self._unlisted.accept_empty_annotation(path, doubt):
                return []
            return self._mask_pairs.build_annotations(path, labels[0] if labels else GOOD, self._file_index)
        label_shapes = tuple(shapes_by_label[labels[0]])
        # A mask file refines boxes, but cannot be attributed to one of several classes.
        if len(labels) == 1 and all(shape.kind == BOX for shape in label_shapes):
            main_annotation, *others = self._mask_pairs.build_annotations(path, labels[0], self._file_index)
            return [replace(main_annotation, shapes=label_shapes), *others]
        return [ClassAnnotation(label, shapes=tuple(shapes_by_label[label])) for label in labels]
