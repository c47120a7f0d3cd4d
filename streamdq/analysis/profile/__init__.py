"""Describes a source without any rules, in one pass and in bounded memory."""

from streamdq.analysis.profile.model import Bin, Distribution, FieldProfile, Profile, Traffic
from streamdq.analysis.profile.profiler import Profiler, profile_source

__all__ = ["Bin", "Distribution", "FieldProfile", "Profile", "Profiler", "Traffic", "profile_source"]
