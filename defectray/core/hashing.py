"""Stable content hashes."""

import hashlib
import json

_FINGERPRINT_LENGTH = 16


def compute_fingerprint(*values: object) -> str:
    """Hash JSON-serializable `values`. Stored model ids depend on this exact encoding."""
    encoded = json.dumps(values, sort_keys=True).encode()
    return hashlib.sha256(encoded).hexdigest()[:_FINGERPRINT_LENGTH]
