"""Helpers that read a reply file without scoring it, and build the expected usage."""

from inspect_ai.model import ModelUsage

from inspect_mrcr.extensions.replay.reply_files import read_replies
from inspect_mrcr.extensions.replay.sample_matching import SampleMatcher


def make_usage(uncached_tokens, output_tokens, cached_tokens=None, reasoning_tokens=None):
    return ModelUsage(
        input_tokens=uncached_tokens,
        input_tokens_cache_read=cached_tokens,
        output_tokens=output_tokens,
        reasoning_tokens=reasoning_tokens,
        total_tokens=uncached_tokens + (cached_tokens or 0) + output_tokens,
    )


def read_reply_file(specs, path, reply_field=None, match_field=None, prefixes_are_shared=False):
    matcher = SampleMatcher(specs, prefixes_are_shared, match_field)
    return read_replies([path], matcher, reply_field)
