"""Read candidate annotation files, detect each one's format from its content, and parse it."""

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast
from xml.etree import ElementTree

from defectray import storage
from defectray.data.readers import yolo
from defectray.data.readers.annotation import Annotation
from defectray.data.readers.coco import CocoDocument, read_coco
from defectray.data.readers.cvat import read_cvat
from defectray.data.readers.file_index import FileIndex, map_files
from defectray.data.readers.label_studio import read_label_studio
from defectray.data.readers.labelme import LabelmeDocument, read_labelme
from defectray.data.readers.manifest import read_manifest
from defectray.data.readers.path_names import LABEL_WORDS, get_stem, strip_image_extension, tokenize_name
from defectray.data.readers.supervisely import SuperviselyDocument, read_supervisely
from defectray.data.readers.via import read_via, read_via_table
from defectray.data.readers.voc import read_voc

# Format names are stored in audit.json.
MANIFEST = "SageMaker manifest"
LABELME = "labelme"
SUPERVISELY = "Supervisely"
LABEL_STUDIO = "Label Studio"
VIA = "VIA"
CVAT = "CVAT"
COCO = "COCO"
VOC = "Pascal VOC"
YOLO = "YOLO"
# Where two formats annotate one image, the first is used.
FORMAT_PRECEDENCE = (MANIFEST, LABELME, SUPERVISELY, LABEL_STUDIO, VIA, CVAT, COCO, VOC, YOLO)
EXTENSION_BY_PER_IMAGE_FORMAT = {LABELME: ".json", SUPERVISELY: ".json", VOC: ".xml", YOLO: ".txt"}
_MANIFEST_EXTENSIONS = (".manifest", ".jsonl", ".ndjson", ".json")
EXTENSIONS = (*_MANIFEST_EXTENSIONS, ".xml", ".csv", ".tsv")

# Detection uses a text search instead of a parser, so that it also identifies a corrupt file's format.
_SIGNATURES = (
    (MANIFEST, _MANIFEST_EXTENSIONS, re.compile(rb'"source-ref"')),
    (LABELME, ".json", re.compile(rb'"shapes"|"imagePath"')),
    (SUPERVISELY, ".json", re.compile(rb'"classTitle"|"objects"')),
    (LABEL_STUDIO, ".json", re.compile(rb'"from_name"|"was_cancelled"|"annotation_id"|"result"')),
    (VIA, ".json", re.compile(rb'"shape_attributes"|"file_attributes"')),
    (VIA, (".csv", ".tsv"), re.compile(rb"region_shape_attributes", re.IGNORECASE)),
    (COCO, ".json", re.compile(rb'"annotations"|"categories"|"file_name"')),
    (CVAT, ".xml", re.compile(rb"<annotations[\s>]")),
    (VOC, ".xml", re.compile(rb"<annotation[\s>]")),
)
_WHITESPACE_AND_BOM = b" \t\r\n\xef\xbb\xbf"
_MAX_XML_DEPTH = 64


@dataclass
class Document:
    path: str
    format: str = ""  # empty if the file is not an annotation
    annotations: list[Annotation] = field(default_factory=list)
    parse_error: str = ""  # the cause and the fix
    is_blank: bool = False


def read_documents(
    file_index: FileIndex, paths: list[str], class_lists: Mapping[str, yolo.ClassList]
) -> list[Document]:
    """Parse the possible annotation files in `paths`. `class_lists` takes precedence over files like `classes.txt`."""
    text_paths = _find_yolo_candidates(file_index, paths)
    if text_paths and "" not in class_lists:
        class_lists = yolo.read_class_lists(file_index) | dict(class_lists)

    def read_document(path: str) -> Document:
        return _parse_document(path, file_index.resolve_path(path), class_lists)

    candidate_paths = [path for path in paths if path in text_paths or path.lower().endswith(EXTENSIONS)]
    return map_files(file_index.root, read_document, candidate_paths)


def _find_yolo_candidates(file_index: FileIndex, paths: list[str]) -> set[str]:
    """Return the text files in directories that hold labels, including those that match no image."""
    image_stems = {get_stem(path).casefold() for path in file_index.images}
    text_paths = [path for path in paths if path.lower().endswith(".txt")]
    label_directories = {
        posixpath.dirname(path)
        for path in text_paths
        if get_stem(strip_image_extension(path)).casefold() in image_stems
    }
    for directory in set(map(posixpath.dirname, text_paths)):
        if not LABEL_WORDS.isdisjoint(tokenize_name(directory.replace("/", " "))):
            label_directories.add(directory)
    return {path for path in text_paths if posixpath.dirname(path) in label_directories}


def _parse_document(path: str, location: str, class_lists: Mapping[str, yolo.ClassList]) -> Document:
    data = storage.read(location)
    searchable_data = data.replace(b"\0", b"")  # makes the signatures match in UTF-16 too
    is_blank = not searchable_data.strip(_WHITESPACE_AND_BOM)
    document = Document(path, _detect_format(path, searchable_data), is_blank=is_blank)
    try:
        if document.format == YOLO:
            document.annotations = yolo.read_yolo(data.decode("utf-8-sig"), yolo.find_class_list(path, class_lists))
        elif document.format == MANIFEST:
            document.annotations = read_manifest(data.decode("utf-8-sig"))
        elif document.format == CVAT:
            document.annotations = read_cvat(_parse_xml(data))
        elif document.format == VOC:
            document.annotations = read_voc(_parse_xml(data))
        elif document.format == VIA and not path.lower().endswith(".json"):
            document.annotations = read_via_table(location)
        elif document.format:
            document.format, document.annotations = _parse_json(data)
    except UnicodeDecodeError:
        document.parse_error = "it is not UTF-8 text. Save it as UTF-8"
    except RecursionError:
        document.parse_error = "it is nested too deeply. Export it again"
    except KeyError as error:
        document.parse_error = f"an entry lacks the key {error}. Correct it, or export it again"
    except ElementTree.ParseError as error:
        document.parse_error = f"{error}. Export it again as UTF-8"
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        document.parse_error = f"{error}. Correct it, or export it again"
    return document


def _detect_format(path: str, data: bytes) -> str:
    lowercase_path = path.lower()
    if lowercase_path.endswith(".txt"):
        return YOLO if yolo.is_yolo_text(data.decode("ascii", "ignore")) else ""
    for format_name, extensions, signature in _SIGNATURES:
        if lowercase_path.endswith(extensions) and signature.search(data):
            return format_name
    return ""


def _parse_xml(data: bytes) -> ElementTree.Element:
    root = ElementTree.fromstring(data.lstrip())
    level = [root]
    for _ in range(_MAX_XML_DEPTH):
        level = [child for element in level for child in element]
        if not level:
            return root
    raise ValueError(f"it is nested more than {_MAX_XML_DEPTH} elements deep")


def _parse_json(data: bytes) -> tuple[str, list[Annotation]]:
    """Return the format and the annotations. The structure overrides the format that the signature suggested."""
    content = json.loads(data)
    match content:
        case {"shapes": _}:
            return LABELME, read_labelme(cast(LabelmeDocument, content))
        case {"images": _, "annotations": _}:
            return COCO, read_coco(cast(CocoDocument, content))
        case {"objects": list(), "size": dict()}:
            return SUPERVISELY, read_supervisely(cast(SuperviselyDocument, content))
        case {"_via_img_metadata": _}:
            return VIA, read_via(content)
        case dict() if any(
            isinstance(entry, dict) and {"filename", "regions"} <= set(entry) for entry in content.values()
        ):
            return VIA, read_via(content)
    match content[0] if isinstance(content, list) and content else content:
        case {"data": dict(), "annotations": list()} | {"data": dict(), "completions": list()}:
            return LABEL_STUDIO, read_label_studio(content)
        case {"task": {"data": dict()}, "result": list()}:
            return LABEL_STUDIO, read_label_studio(content)
    if isinstance(content, list) and any(isinstance(task, dict) and "annotation_id" in task for task in content):
        return LABEL_STUDIO, read_label_studio(content)
    return "", []
