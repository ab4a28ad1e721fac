"""Match each parsed annotation to its image file."""

import posixpath
from dataclasses import dataclass, field

from defectray import storage
from defectray.data.readers.annotation import Annotation
from defectray.data.readers.documents import EXTENSION_BY_PER_IMAGE_FORMAT, FORMAT_PRECEDENCE, YOLO, Document
from defectray.data.readers.file_index import AmbiguousNameError, FileIndex, ImageIndex
from defectray.data.readers.path_names import get_document_split, get_path_split, get_stem
from defectray.data.sample import ValidationIssue
from defectray.imaging.decode import is_image_name


@dataclass
class AnnotationMatches:
    annotation_by_image: dict[str, Annotation] = field(default_factory=dict)
    images_with_corrupt_annotation: set[str] = field(default_factory=set)
    has_unmatched_annotation: bool = False


def match_annotations(file_index: FileIndex, image_index: ImageIndex, documents: list[Document]) -> AnnotationMatches:
    matcher = _AnnotationMatcher(file_index, image_index, {document.format for document in documents})
    format_order = (*FORMAT_PRECEDENCE, "")  # unrecognized files come last
    for document in sorted(documents, key=lambda document: format_order.index(document.format)):
        matcher.add_document(document)
    return matcher.matches


class _AnnotationMatcher:
    """The first annotation that is added for an image takes precedence."""

    def __init__(self, file_index: FileIndex, image_index: ImageIndex, formats: set[str]) -> None:
        self.matches = AnnotationMatches()
        self._file_index = file_index
        self._image_index = image_index
        self._per_image_extensions = tuple(
            extension for name, extension in EXTENSION_BY_PER_IMAGE_FORMAT.items() if name in formats
        )
        self._image_and_mask_index = ImageIndex(file_index.images)
        self._document_by_image: dict[str, Document] = {}

    def add_document(self, document: Document) -> None:
        sibling_image = None
        if not document.format or document.format in EXTENSION_BY_PER_IMAGE_FORMAT:
            try:
                sibling_image = self._image_index.find_sibling(document.path)
            except AmbiguousNameError as error:
                if document.format:
                    self._report_issue(document, "ambiguous_image", f"{error}. Rename one")
                return
        if not document.format:
            if not self._is_expected_annotation(document, sibling_image):
                return
            document = _interpret_unrecognized_document(document)

        if document.parse_error:
            self._report_issue(document, "damaged_annotation", document.parse_error)
            if sibling_image:
                self.matches.images_with_corrupt_annotation.add(sibling_image)
        for annotation in document.annotations:
            if not annotation.is_pending:
                self._add_annotation(document, annotation, sibling_image)
        self._file_index.mark_unused(document.path, "it labels no image")

    def _is_expected_annotation(self, document: Document, sibling_image: str | None) -> bool:
        """Whether `document` has the path that an unannotated image's annotation file would have."""
        if sibling_image is None or sibling_image in self._document_by_image:
            return False
        return document.path.lower().endswith(self._per_image_extensions)

    def _add_annotation(self, document: Document, annotation: Annotation, sibling_image: str | None) -> None:
        if document.format not in EXTENSION_BY_PER_IMAGE_FORMAT:
            annotation.split = annotation.split or get_document_split(document.path)
        try:
            image = sibling_image or self._find_image(document, annotation)
            if image and annotation.mask:
                annotation.mask = self._find_mask(document, annotation.mask, image)
        except AmbiguousNameError as error:
            self._report_issue(document, "ambiguous_image", f"{error}. Rename one")
            return
        if image is None:
            name = annotation.image_name or get_stem(document.path)
            cause = f"its image {name} is not below {self._file_index.root}. Add the image, or remove its annotation"
            self._report_issue(document, "missing_image", cause)
            self.matches.has_unmatched_annotation = True
        elif image not in self._document_by_image:
            self._document_by_image[image] = document
            self.matches.annotation_by_image[image] = annotation
            self._file_index.mark_used(document.path)
        elif self._document_by_image[image].format == document.format:
            self._merge_duplicate_annotation(image, document, annotation)
        else:
            preferred_format = self._document_by_image[image].format
            self._file_index.mark_unused(document.path, f"the {preferred_format} annotation takes precedence")

    def _find_image(self, document: Document, annotation: Annotation) -> str | None:
        if annotation.embeds_image:  # more reliable than a file of the same name in another directory
            return document.path
        relative_name = annotation.image_name.removeprefix(f"{self._file_index.root}/")
        if relative_name != annotation.image_name:
            return relative_name
        if storage.is_s3(annotation.image_name) and self._is_remote_reference(annotation.image_name):
            return annotation.image_name
        names = [annotation.image_name, annotation.fallback_name]
        if document.format in EXTENSION_BY_PER_IMAGE_FORMAT:
            names.insert(0, get_stem(document.path))
        split = annotation.split or get_path_split(document.path)
        for name in filter(None, names):
            if image := self._image_index.find_by_name(name, document.path, split):
                return image
        # The recorded path may lead outside the indexed directory.
        if "://" in annotation.image_name:
            return None
        path = posixpath.normpath(posixpath.join(document.path, "..", annotation.image_name.replace("\\", "/")))
        return path if is_image_name(path) and storage.is_file(self._file_index.resolve_path(path)) else None

    def _is_remote_reference(self, url: str) -> bool:
        """Whether to read `url` itself. Beside downloaded images, an S3 URL only records where they came from."""
        if storage.is_s3(self._file_index.root) and self._image_and_mask_index.find_by_name(url) is None:
            return True
        return not self._file_index.images

    def _find_mask(self, document: Document, name: str, image: str) -> str:
        """Return the path of the mask `name`. The path of a missing mask is reported when it is read."""
        if name.startswith(f"{self._file_index.root}/") or (storage.is_s3(name) and storage.is_s3(image)):
            return name.removeprefix(f"{self._file_index.root}/")
        mask = self._image_and_mask_index.find_by_name(name, document.path, is_extension_required=True)
        if mask and mask != image:
            return mask
        return posixpath.normpath(posixpath.join(document.path, "..", name.rpartition("://")[2]))

    def _merge_duplicate_annotation(self, image: str, document: Document, annotation: Annotation) -> None:
        first_path = self._document_by_image[image].path
        first = self.matches.annotation_by_image[image]
        if (first.shapes, first.tags, first.mask) != (annotation.shapes, annotation.tags, annotation.mask):
            self._report_issue(document, "conflicting_labels", f"{first_path} annotates {image} differently. Keep one")
        elif first.split and annotation.split and first.split != annotation.split:
            message = (
                f"{first_path} assigns {image} to {first.split}, but {document.path} assigns it to {annotation.split}. "
                "Keep it in one split."
            )
            issue = ValidationIssue("leak", self._file_index.resolve_path(image), message)
            self._file_index.accounting.report_issue(issue)
        else:
            self._file_index.mark_used(document.path)
        first.split = first.split or annotation.split

    def _report_issue(self, document: Document, kind: str, cause: str) -> None:
        location = self._file_index.resolve_path(document.path)
        subject = f"the {document.format} file {location}" if document.format else location
        self._file_index.accounting.report_issue(ValidationIssue(kind, location, f"Cannot use {subject}: {cause}."))


def _interpret_unrecognized_document(document: Document) -> Document:
    """A blank YOLO file means defect-free. Anything else is an error, or its image would be labeled good."""
    if document.is_blank and document.path.lower().endswith(EXTENSION_BY_PER_IMAGE_FORMAT[YOLO]):
        return Document(document.path, YOLO, [Annotation()])
    return Document(document.path, parse_error="it is empty or not an annotation. Correct or remove it")
