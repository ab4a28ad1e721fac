"""Decode PBM, PGM, PPM and PAM. A binary file may have several images, one after another.

OpenCV ignores the maximum value of a binary file, and Pillow reduces 16-bit color to 8 bits. Both read one image only.
"""

import re
from functools import partial
from typing import NamedTuple

import numpy as np

from defectray.core.errors import UnreadableError
from defectray.imaging.pages import (
    EncodedPage,
    build_corrupt_error,
    build_truncated_error,
    check_page_count,
    check_pixel_counts,
    scale_to_full_range,
)

_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|%b)++(\d{1,10}+)" % _COMMENT
_HEADER_END = rb"(?:%b)?\s" % _COMMENT
_SIGNATURE = re.compile(rb"P[1-6]\s++[#\d]|P7\n")
_BITMAP_HEADER = re.compile(rb"P[14]" + _NUMBER * 2 + _HEADER_END)
_GRAY_OR_COLOR_HEADER = re.compile(rb"P[2356]" + _NUMBER * 3 + _HEADER_END)
_PAM_HEADER = re.compile(rb"P7\n.{0,65536}?\nENDHDR\n", re.DOTALL)
_PAM_FIELD = re.compile(rb"^(WIDTH|HEIGHT|DEPTH|MAXVAL)[ \t]+(\d{1,10})\s", re.MULTILINE)
_PADDING = re.compile(rb"[\s\0]*+")

_PLAIN_FORMATS = (b"P1", b"P2", b"P3")  # samples are decimal text
_BITMAP_FORMATS = (b"P1", b"P4")  # 1 is black
_COLOR_FORMATS = (b"P3", b"P6")
_MAX_SAMPLE_VALUE = 65535


class _Header(NamedTuple):
    magic_number: bytes
    width: int
    height: int
    channel_count: int
    max_value: int
    raster_offset: int


def is_netpbm(data: bytes, offset: int = 0) -> bool:
    return _SIGNATURE.match(data, offset) is not None


def list_netpbm_pages(data: bytes) -> list[EncodedPage]:
    pages: list[EncodedPage] = []
    offset = 0
    while offset < len(data):
        check_page_count(len(pages) + 1)
        header = _parse_header(data, offset)
        check_pixel_counts([header.width * header.height])
        is_plain = header.magic_number in _PLAIN_FORMATS
        end_offset = len(data) if is_plain else header.raster_offset + _compute_raster_size(header)
        if end_offset > len(data):
            raise build_truncated_error()
        raster = memoryview(data)[header.raster_offset : end_offset]
        pages.append(EncodedPage(len(pages) + 1, header.width * header.height, partial(_decode_raster, raster, header)))
        padding = _PADDING.match(data, end_offset)
        offset = padding.end() if padding else end_offset
    return pages


def _parse_header(data: bytes, offset: int) -> _Header:
    magic_number = data[offset : offset + 2]
    if match := _BITMAP_HEADER.match(data, offset):
        header = _Header(magic_number, int(match[1]), int(match[2]), 1, 1, match.end())
    elif match := _GRAY_OR_COLOR_HEADER.match(data, offset):
        channel_count = 3 if magic_number in _COLOR_FORMATS else 1
        header = _Header(magic_number, int(match[1]), int(match[2]), channel_count, int(match[3]), match.end())
    elif match := _PAM_HEADER.match(data, offset):
        fields = dict(_PAM_FIELD.findall(match[0]))
        width, height, depth, max_value = (int(fields.get(name, 0)) for name in b"WIDTH HEIGHT DEPTH MAXVAL".split())
        header = _Header(magic_number, width, height, depth, max_value, match.end())
    else:
        ends_in_header = magic_number.startswith(b"P") and len(data) - offset < 64
        raise build_truncated_error() if ends_in_header else build_corrupt_error()
    if 0 in (header.width, header.height, header.channel_count) or not 0 < header.max_value <= _MAX_SAMPLE_VALUE:
        raise build_corrupt_error()
    if header.channel_count > 4:
        raise UnreadableError("unsupported", f"the image has {header.channel_count} channels; use gray or RGB")
    return header


def _get_sample_type(header: _Header) -> np.dtype:
    return np.dtype("u1" if header.max_value <= 255 else ">u2")


def _compute_raster_size(header: _Header) -> int:
    if header.magic_number in _BITMAP_FORMATS:
        return header.height * ((header.width + 7) // 8)
    return header.height * header.width * header.channel_count * _get_sample_type(header).itemsize


def _decode_raster(raster: memoryview, header: _Header) -> np.ndarray:
    if header.magic_number in _PLAIN_FORMATS:
        samples = _parse_plain_samples(bytes(raster), header)
    elif header.magic_number in _BITMAP_FORMATS:
        samples = np.unpackbits(np.frombuffer(raster, np.uint8).reshape(header.height, -1), axis=1, count=header.width)
    else:
        samples = np.frombuffer(raster, _get_sample_type(header))
    if samples.max() > header.max_value:
        raise build_corrupt_error()
    if header.magic_number in _BITMAP_FORMATS:
        samples = 1 - samples
    samples = samples.reshape(header.height, header.width, header.channel_count)
    return scale_to_full_range(samples[..., : 1 if header.channel_count < 3 else 3], header.max_value)


def _parse_plain_samples(text: bytes, header: _Header) -> np.ndarray:
    text = re.sub(_COMMENT, b"", text)
    digits = text.translate(None, b" \t\n\v\f\r")
    if not digits.isdigit():
        raise build_corrupt_error() if digits else build_truncated_error()
    if header.magic_number in _BITMAP_FORMATS:  # its samples need no separator
        samples = np.frombuffer(digits, np.uint8) - ord("0")
    else:
        samples = np.fromstring(text, np.uint64, sep=" ")
    expected_count = header.height * header.width * header.channel_count
    if len(samples) != expected_count:
        raise build_truncated_error() if len(samples) < expected_count else build_corrupt_error()
    return samples
