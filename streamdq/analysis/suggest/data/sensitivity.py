"""Decides which fields a draft declares as sensitive, and which values it may quote."""

from dataclasses import replace

from streamdq.analysis.profile import Profile
from streamdq.analysis.profile.identifiers import find_field_identifiers, is_identifier_field
from streamdq.analysis.profile.name_heuristics import is_secret_name
from streamdq.analysis.suggest.data.selection import get_parent_path
from streamdq.core.paths import Path


def find_sensitive_fields(profile: Profile, *, unmask: bool) -> tuple[list[Path], Profile]:
    """Returns the paths to declare as sensitive, and `profile` with `sensitive` set where no value may be quoted."""
    sensitive_paths: dict[Path, None] = {}  # an ordered set
    fields = {}
    for name, field in profile.fields.items():
        identifiers = find_field_identifiers(field)
        is_sensitive = (
            field.sensitive or get_parent_path(field.path) in sensitive_paths or is_identifier_field(field, identifiers)
        )
        # The profile marks an object as sensitive even if only one of its members is.
        is_container = field.type in ("list", "object") and not is_secret_name(field.path)
        if is_sensitive and field.present_count and not is_container:
            sensitive_paths[field.path] = None
        fields[name] = field if unmask else replace(field, sensitive=is_sensitive or bool(identifiers))
    return list(sensitive_paths), replace(profile, fields=fields)
